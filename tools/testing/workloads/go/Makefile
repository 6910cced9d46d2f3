# SPDX-License-Identifier: MIT OR Apache-2.0
#
# The Go programs that guests profile. The host's Go builds them for both architectures, and uses the
# toolchain's compiler for the C of arm64.

export GOCACHE := $(OUT)/../go-cache
export GOTMPDIR := $(OUT)
export CGO_ENABLED := 1
ifeq ($(GUEST_ARCH),arm64)
export GOARCH := arm64
export CC := $(CURDIR)/cc-arm64
endif

all: $(OUT)/chains

# It is stripped, so that its names too must come from Go's own table. Its C has none.
$(OUT)/chains: chains.go
	TMPDIR=$(OUT) go build -ldflags='-s -w' -o $@ $<

$(OUT)/%: %.go
	TMPDIR=$(OUT) go build -o $@ $<
