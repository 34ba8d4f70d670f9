// The iptables-shim CNI plugin.
package main

func main() {}
