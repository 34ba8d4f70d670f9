// Package mixed holds the stories of a host and a container whose releases of
// iptables differ. The matrix puts each container's /usr under images/.
package mixed
