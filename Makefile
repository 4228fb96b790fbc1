# make             builds a relocatable tree in build/ (PROFILE=dev: a quick, unoptimised one in build/dev/)
# make install     copies the tree to PREFIX
# make deb, wheel  build packages in build/packages/ (see docs/installing.md)
# make bench       checks and times all-reduce, on the GPU if there is one, else on host memory
# make docs        rewrites docs/settings.md from src/settings.rs
# make test        lints and quick tests
# make test-full   tests that need large tools, which it installs
# make test-cross  the part of those that runs arm64 and ppc64el builds in an emulator

PREFIX  ?= $(HOME)/.local/opt/farside
PROFILE ?= release
CARGO   ?= cargo
RUSTC   ?= rustc
CFLAGS  ?= -O2
WARN    := -Wall -Wextra -Werror
FRONT   := --edition 2024 --crate-type cdylib -O -C lto -C panic=abort -C strip=symbols -C link-arg=-Wl,-z,defs

# A shell leaves the tilde in `make PREFIX=~/dir` alone.
override PREFIX := $(patsubst ~/%,$(HOME)/%,$(PREFIX))

# CROSS=aarch64-linux-gnu or powerpc64le-linux-gnu builds for that machine, in build/CROSS/.
ifdef CROSS
CC     := $(CROSS)-gcc
AR     := $(CROSS)-ar
TRIPLE := $(subst -linux,-unknown-linux,$(CROSS))
FOR    := --target $(TRIPLE) --config 'target.$(TRIPLE).linker="$(CC)"'
FRONT  += --target $(TRIPLE) -C linker=$(CC)
endif

TREE   := build$(CROSS:%=/%)$(if $(filter dev,$(PROFILE)),/dev)
TARGET := $(or $(CARGO_TARGET_DIR),target)$(TRIPLE:%=/%)/$(if $(filter dev,$(PROFILE)),debug,$(PROFILE))
VENV   := build/venv
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)

.PHONY: all install deb wheel test-programs bench docs test test-full test-cross lint lint-python clean FORCE
.DELETE_ON_ERROR:
all:

# The tree. Each part adds its files to FILES, by their path in the tree.

FILES := bin/farside lib/libfarside.so
FILES += $(patsubst device/%,include/%,$(shell find device -name '*.hpp'))
FILES += $(if $(wildcard include),$(shell find include -type f))

$(TARGET)/farside: FORCE
	$(CARGO) build $(FOR) --profile $(PROFILE) --bin farside

$(TARGET)/libfarside.so: FORCE
	$(CARGO) rustc $(FOR) --profile $(PROFILE) -p farside --lib --features abi --crate-type cdylib \
	    -- -C link-arg=-Wl,-soname,libfarside.so,-z,nodelete

$(TREE)/bin/farside: $(TARGET)/farside
	install -D $< $@

$(TREE)/lib/libfarside.so: $(TARGET)/libfarside.so
	install -D $< $@

FILES += lib/libnccl.so.2 lib/libnccl.so lib/librccl.so.1 lib/librccl.so

$(TREE)/lib/libnccl.so.2 $(TREE)/lib/librccl.so.1: front/front.rs | $(TREE)/lib/libfarside.so
	$(RUSTC) $(FRONT) $(FRONT_FLAGS) $< -o $@ -L $(@D) $(if $(findstring rccl,$(@F)),--cfg rccl) \
	    -C link-arg=-Wl,-soname,$(@F) -C link-arg='-Wl,-rpath,$$ORIGIN'

$(TREE)/lib/libnccl.so: | $(TREE)/lib/libnccl.so.2
	ln -sf libnccl.so.2 $@

$(TREE)/lib/librccl.so: | $(TREE)/lib/librccl.so.1
	ln -sf librccl.so.1 $@

# rocSHMEM's front, which falls back on the library in the tree $(2). It is made again for the installed tree.
FILES += lib/librocshmem.a
rocshmem_front = mkdir -p "$(1)/lib" && \
    $(CC) $(CFLAGS) $(WARN) -fPIC -Idevice -DFARSIDE_INSTALLED='"$(2)/lib/libfarside.so"' \
        -c src/abi/rocshmem/front.c -o "$(1)/lib/front.o" && \
    $(AR) rcs "$(1)/lib/librocshmem.a" "$(1)/lib/front.o" && rm "$(1)/lib/front.o"

$(TREE)/lib/librocshmem.a: src/abi/rocshmem/front.c device/rocshmem/runtime.hpp
	$(call rocshmem_front,$(TREE),$(CURDIR)/$(TREE))

FILES += bin/oshcc bin/oshc++ bin/oshrun

$(TREE)/bin/oshcc $(TREE)/bin/oshc++: wrappers/oshcc
	install -D $< $@

$(TREE)/bin/oshrun: wrappers/oshrun
	install -D $< $@

$(TREE)/include/%: include/%
	@install -D -m 644 $< $@

$(TREE)/include/%: device/%
	@install -D -m 644 $< $@

# What CMake and pkg-config read. The names of the vendors' libraries come with the vendors' versions.
FILES += $(foreach name,rccl rocshmem,$(addprefix lib/cmake/$(name)/$(name),-config.cmake -config-version.cmake))
FILES += $(patsubst %,lib/pkgconfig/%.pc,farside nccl rccl rocshmem)
version_farside  := $(VERSION)
version_nccl     := 2.32.7
version_rccl     := 2.31.0
version_rocshmem := 3.4.0
libs_rocshmem    := -ldl
describe = mkdir -p $(@D) && \
    sed -e 's/@NAME@/$(1)/g' -e 's/@VERSION@/$(version_$(1))/g' -e 's/ *@LIBS@/$(libs_$(1):%= %)/' $< >$@

$(TREE)/lib/cmake/%-config.cmake: packaging/config.cmake.in Makefile
	@$(call describe,$(*F))

$(TREE)/lib/cmake/%-config-version.cmake: packaging/config-version.cmake.in Makefile
	@$(call describe,$(*F))

$(TREE)/lib/pkgconfig/%.pc: packaging/library.pc.in Makefile
	@$(call describe,$*)

FILES := $(filter-out $(WITHOUT),$(FILES))
all: $(addprefix $(TREE)/,$(FILES))

# Fills the cache of the tree $(1) for KERNELS, which lists COMPILER=TARGET,...; without it, for this node's GPUs.
fill_cache = $(TREE)/bin/farside compile --into "$(1)/lib/kernels" $(KERNELS)

install: all
	mkdir -p "$(DESTDIR)$(PREFIX)"
	tar cf - -C $(TREE) $(FILES) | tar xf - --no-same-owner -C "$(DESTDIR)$(PREFIX)"
	$(call rocshmem_front,$(DESTDIR)$(PREFIX),$(if $(filter /%,$(firstword $(PREFIX))),,$(CURDIR)/)$(PREFIX))
	$(if $(KERNELS),$(call fill_cache,$(DESTDIR)$(PREFIX)))
	@echo "Installed. Add $(PREFIX)/bin to PATH."

# The host tests that need no Rust. TREE/tests/run runs them.
test-programs: $(addprefix $(TREE)/tests/,run nccl types behaviour)

test_program = mkdir -p $(@D) && $(CC) -O1 $(WARN) -pthread -I$(TREE)/include $(filter %.c,$^) -o $@ \
    -L$(TREE)/lib -Wl,-rpath,'$$ORIGIN/../lib'

$(TREE)/tests/nccl: $(addprefix tests/nccl/,harness.c harness.h collectives.c communicators.c) $(wildcard include/*.h) | all
	$(test_program) -lnccl -ldl

$(TREE)/tests/%: tests/shmem/%.c tests/shmem/harness.h $(wildcard include/*.h include/farside/*.h) | all
	$(test_program) -lfarside -lm

$(TREE)/tests/run: packaging/tests.sh
	install -D $< $@

# Packages. Each starts from the tree as it is installed in a folder of its own.
PACKAGES ?= $(TREE)/packages
define stage
$(if $(CROSS),$(error build packages on the kind of machine that they are for))
rm -rf "$(PACKAGES)/$@-stage"
$(MAKE) install DESTDIR="$(PACKAGES)/$@-stage" PREFIX=/usr/lib/farside KERNELS=
cd "$(PACKAGES)/$@-stage/usr/lib/farside" && strip --strip-debug bin/farside lib/libfarside.so
$(call fill_cache,$(PACKAGES)/$@-stage/usr/lib/farside)
endef

deb: all test-programs
	$(stage)
	cp -r $(TREE)/tests "$(PACKAGES)/$@-stage/usr/lib/farside"
	packaging/deb.sh $(VERSION) "$(PACKAGES)/$@-stage" "$(PACKAGES)"
	rm -r "$(PACKAGES)/$@-stage"

wheel: all
	$(stage)
	python3 packaging/make_wheel.py $(VERSION) "$(PACKAGES)/$@-stage/usr/lib/farside" "$(PACKAGES)"
	rm -r "$(PACKAGES)/$@-stage"

bench: all
	$(TREE)/bin/farside bench all-reduce

docs:
	$(CARGO) run --quiet --bin farside -- info --markdown > docs/settings.md

# Checks. Tests build the dev tree themselves (tests/common/tree.rs), so `cargo test` alone works too.

lint:
	@$(CARGO) fmt --version >/dev/null 2>&1 || rustup component add rustfmt
	@$(CARGO) clippy --version >/dev/null 2>&1 || rustup component add clippy
	$(CARGO) fmt --all --check
	$(CARGO) clippy --locked --workspace --all-targets --all-features -- -D warnings
	rustfmt --edition 2024 --check front/front.rs tests/models/models.rs
	clippy-driver $(FRONT) front/front.rs --emit metadata --out-dir $(TARGET) -D warnings

test: lint
	@tests/need.sh g++ iproute2
	$(MAKE) PROFILE=dev
	$(CARGO) test --workspace --no-fail-fast

$(VENV)/ready: tests/requirements.txt
	@python3 -c 'import ensurepip' 2>/dev/null || tests/need.sh python3-venv
	python3 -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --requirement $<
	touch $@

PYTHON = $(shell find . -path ./build -prune -o -path ./target -prune -o -name '*.py' -print)

lint-python: $(VENV)/ready
	$(if $(PYTHON),$(VENV)/bin/ruff check --no-cache $(PYTHON))
	$(if $(PYTHON),$(VENV)/bin/ruff format --no-cache --check $(PYTHON))
	$(if $(filter-out ./tests/%,$(PYTHON)),$(VENV)/bin/mypy --strict --ignore-missing-imports --no-namespace-packages \
	    --cache-dir build/mypy $(filter-out ./tests/%,$(PYTHON)))

build/toolkits/ready: tests/toolkits.sh | $(VENV)/ready
	$< $(@D)
	touch $@

build/torch/ready:
	micromamba create --quiet --yes --prefix "$(CURDIR)/$(@D)" --override-channels --channel conda-forge pytorch-cpu=2.10.0
	touch $@

# rustup may have no other machine's standard library. This is the newest Rust for which conda-forge has both.
build/cross/ready:
	rm -rf $(@D)
	micromamba create --quiet --yes --prefix "$(CURDIR)/$(@D)/rust" --override-channels --channel conda-forge --no-deps \
	    rust=1.93.1 $(patsubst %,rust-std-%-unknown-linux-gnu=1.93.1,x86_64 aarch64 powerpc64le)
	touch $@

test-full: test-cross
test-full: lint-python build/toolkits/ready build/torch/ready
	@tests/need.sh cmake dpkg-dev git
	@tests/need.sh iproute2 pkg-config libpmix-dev openmpi-bin libopenmpi-dev mpich libmpich-dev
	@tests/need.sh slurmctld slurmd slurm-client munge
	@tests/need.sh libibverbs-dev ibverbs-providers qemu-system-x86 busybox-static kmod cpio xz-utils
	@# apt removes a backported qemu-utils to make room for the emulator, so this puts a matching one back.
	@tests/need.sh qemu-utils
	@tests/need.sh valgrind g++ clang-22 clang-tools-22 lld-22 llvm-22
	$(MAKE) PROFILE=dev
	$(CARGO) test --workspace --no-fail-fast --tests -- --ignored
	$(CARGO) test --locked --manifest-path tests/models/Cargo.toml --target-dir $(dir $(TARGET))

test-cross: build/cross/ready
	@tests/need.sh qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross gcc-powerpc64le-linux-gnu libc6-dev-ppc64el-cross
	$(MAKE) PROFILE=dev
	tests/cross.sh aarch64-linux-gnu
	tests/cross.sh powerpc64le-linux-gnu

clean:
	rm -rf build
	$(CARGO) clean
