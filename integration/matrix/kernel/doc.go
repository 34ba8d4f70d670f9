// Package kernel holds the stories that need a kernel with modules. They unload
// and hide modules, so they run only in the matrix's virtual machines, one at a time.
package kernel
