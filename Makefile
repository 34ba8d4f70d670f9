GOLANGCI_LINT := v2.15.0
FUZZTIME ?= 30s

export CGO_ENABLED := 0

BINARIES := $(patsubst plugins/%/main.go,bin/%,$(wildcard plugins/*/main.go))
SOURCES := go.mod go.sum scripts/build.sh scripts/release.sh $(wildcard .git/logs/HEAD) \
	$(shell find $(wildcard plugins pkg) -type d -o -name '*.go' ! -name '*_test.go')
LINTER := .tools/golangci-lint-$(GOLANGCI_LINT)/golangci-lint

.PHONY: build help tools packages demo test lint bench soak fuzz e2e matrix dist distcheck install clean

build: $(BINARIES) ## Build the static binaries into bin/

$(BINARIES) &: $(SOURCES)
	scripts/build.sh bin
	@touch $(BINARIES)

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z0-9]+:.*## / { printf "  make %-10s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

# cnitool and the reference plugins, at the versions in go.mod. Go links only those that are outdated.
tools: .tools/cni/cnitool
.tools/cni/cnitool: go.mod
	go build -trimpath -o .tools/cni/ tool
	@touch $@

packages:
	@scripts/packages.sh

demo: build tools ## Show a teardown that stock portmap fails and portmap-shim finishes
	@scripts/packages.sh xtables-nft-multi:iptables ip:iproute2 unshare:util-linux socat:socat
	@scripts/demo.sh

test: build tools packages ## Run the unit and integration tests, each in namespaces of its own
	go test -count=1 -timeout 30m ./...

lint: $(LINTER) ## Run golangci-lint, with gofmt and go vet, on all code
	$(LINTER) run ./...

$(LINTER):
	GOBIN=$(abspath $(@D)) go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(GOLANGCI_LINT)

bench: build tools packages ## Time portmap-shim against stock portmap
	@scripts/bench.sh

soak: build tools packages ## Compare 100 random sequences with stock, and run 10,000 steps with faults, in each rule store
	DIFFERENTIAL_RUNS=$${DIFFERENTIAL_RUNS:-100} SOAK_STEPS=$${SOAK_STEPS:-10000} \
		go test -count=1 -timeout 0 -p 1 -parallel 3 -v ./integration/differential ./integration/soak

fuzz: ## Run each fuzz target for FUZZTIME
	@scripts/fuzz.sh $(FUZZTIME)

e2e: build tools packages ## Test under containerd, podman, Kubernetes and systemd (root only)
	@scripts/e2e.sh '$(RUN)'

matrix: ## Test on Debian's kernels and iptables releases, and on other architectures; RUN selects
	@scripts/matrix.sh '$(RUN)' '$(STORIES)'

dist: ## Build the archives, packages, image, chart and kubectl plugin into dist/; ARCHES=all for more than amd64 and arm64
	@scripts/dist.sh

distcheck: build tools packages ## Test the archives, packages, image, chart and alerts
	@scripts/distcheck.sh '$(RUN)'

install: build ## Put portmap-shim on this node; ARGS go to `portmap-shim install`
	bin/portmap-shim install $(ARGS)

clean: ## Remove what was built
	rm -rf bin dist .tools
