// The portmap-shim CNI plugin.
package main

func main() {}
