//! Each package, built by its one command, then installed and used in a clean folder outside the checkout.

#[path = "../common/rig.rs"]
mod rig;
#[path = "../common/tree.rs"]
mod tree;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;
use tree::succeed;

/// A user's folder, which is also the home of the user's caches.
struct User(TempDir);

impl User {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// A script that runs there on host memory, with the checkout in `$SOURCE`.
    fn shell(&self, script: &str) -> Command {
        let mut command = Command::new("timeout");
        command.args(["1800", "sh", "-euc", script]).current_dir(&self.0).env("SOURCE", tree::repository());
        command.env("NCCL_SOCKET_IFNAME", "lo").env("FARSIDE_GPU", "none").env("FARSIDE_CACHE_DIR", self.path("cache"));
        command.env_remove("LD_LIBRARY_PATH").env_remove("MAKEFLAGS");
        command
    }

    fn run(&self, script: &str) -> String {
        succeed(&mut self.shell(script))
    }

    fn make(&self, target: &str, kernels: &str) {
        let cache = format!("FARSIDE_CACHE_DIR={}", rig::folder().join("cache").display());
        tree::make(&[target, &format!("PACKAGES={}", self.0.path().display()), kernels, &cache, "FARSIDE_GPU=none"]);
    }

    fn bench(&self, farside: &str, environment: Vec<(&str, std::ffi::OsString)>) {
        let script = format!("{farside} bench all-reduce --sizes 1K,4K --modes plain --repeats 1 --timeout 10min");
        let mut command = self.shell(&script);
        let report = succeed(command.envs(environment).env("FARSIDE_CACHE_DIR", self.path("cache")));
        assert!(report.contains("All 2 cases were right"), "{report}");
    }

    /// Builds the example against `tree` without a run path, so that only `--preload` can give it a library.
    fn preload(&self, farside: &str, tree: &str) {
        assert_averages(&self.run(&format!(
            "cc \"$SOURCE/examples/all_reduce.c\" -I{tree}/include -L{tree}/lib -lnccl -o all_reduce
             {farside} run -n 2 --preload ./all_reduce"
        )));
    }
}

#[track_caller]
fn assert_averages(output: &str) {
    assert_eq!(output.matches("of 2: element 10 averages to 5\n").count(), 2, "{output}");
}

fn stand_in_compiler() -> PathBuf {
    rig::folder().join("libnvrtc.so.13")
}

#[test]
#[ignore = "builds packages"]
fn debian_packages_install_beside_rccl_and_need_no_compilation() {
    let user = User::new();
    user.make("deb", &format!("KERNELS={}=sm_90", stand_in_compiler().display()));
    // Debian 12 has no RCCL. These are the paths that its later packages, and Open MPI's, hold.
    user.run(
        "lib=usr/lib/$(cc -dumpmachine)
         for file in $lib/librccl.so.1 $lib/librccl.so $lib/cmake/rccl/rccl-config.cmake usr/include/rccl/rccl.h \
             usr/bin/oshcc usr/bin/oshrun; do install -D /dev/null vendor/$file; done
         mkdir -m 755 vendor/DEBIAN
         printf 'Package: librccl1\\nVersion: 6\\nArchitecture: all\\nMaintainer: none\\nDescription: none\\n' >vendor/DEBIAN/control
         dpkg-deb --build vendor librccl1.deb",
    );
    // The scratch root knows of the machine's packages, so that the dependencies are checked.
    let dpkg = "PATH=$PATH:/usr/sbin:/sbin dpkg --root=\"$PWD/root\" --log=dpkg.log --force-not-root";
    user.run(&format!(
        "mkdir -p root/var/lib/dpkg; cp /var/lib/dpkg/status root/var/lib/dpkg; {dpkg} --install librccl1.deb farside*.deb"
    ));
    let listed = user.run(&format!("{dpkg} --listfiles farside farside-dev farside-tests farside-doc"));
    let shared = |path: &&str| path.starts_with('/') && !path.contains("/farside") && !Path::new(path).is_dir();
    assert_eq!(listed.lines().find(shared), None);
    assert!(listed.contains("/usr/share/doc/farside-doc/docs/installing.md"), "{listed}");

    user.bench("root/usr/bin/farside", vec![]);
    user.preload("root/usr/bin/farside", "root/usr/lib/farside");
    assert!(user.run("root/usr/bin/farside-tests").contains("All passed"));
    user.run(
        "root/usr/bin/farside-oshcc root/usr/share/doc/farside-doc/examples/shmem/sort.c -o sort
         root/usr/bin/farside-oshrun -np 2 ./sort",
    );

    // The first of the stand-in's devices is of that target.
    let mut on_gpu = rig::environment();
    on_gpu.push(("CUDA_VISIBLE_DEVICES", "0".into()));
    user.bench("root/usr/bin/farside", on_gpu);
    assert!(!user.path("cache").exists(), "a kernel was compiled");

    user.run(&format!("{dpkg} --purge farside farside-dev farside-tests farside-doc"));
    assert_eq!(user.run("find root/usr -name '*farside*'"), "");
    assert!(user.path("root/usr/include/rccl/rccl.h").exists());
}

#[test]
#[ignore = "builds packages"]
fn the_wheel_gives_a_python_program_its_nccl() {
    let user = User::new();
    user.make("wheel", "KERNELS=");
    user.run("python3 -m venv venv; venv/bin/pip install --no-index farside-*-manylinux_*.whl");
    user.bench("venv/bin/farside", vec![]);
    let root = user.run("venv/bin/python -c 'import farside; print(farside.ROOT)'");
    user.preload("venv/bin/python -m farside", root.trim());
    // As PyTorch does, it asks for the library by its soname.
    let program =
        "import ctypes as c; v = c.c_int(); c.CDLL('librccl.so.1').ncclGetVersion(c.byref(v)); print(v.value)";
    let version = user.run(&format!("venv/bin/farside run --preload venv/bin/python -c \"{program}\""));
    let described = user.run(&format!("pkg-config --modversion {}/lib/pkgconfig/rccl.pc", root.trim()));
    let number = described.trim().split('.').fold(0, |sum, part| sum * 100 + part.parse::<u32>().unwrap());
    assert_eq!(version.trim(), number.to_string());
    user.run("venv/bin/pip uninstall --yes farside");
    assert_eq!(user.run("find venv -name '*farside*'"), "");
}

#[test]
#[ignore = "needs PyTorch"]
fn the_pytorch_workloads_can_be_rehearsed_on_an_installed_tree() {
    let user = User::new();
    tree::make(&["install", &format!("PREFIX={}", user.path("tree").display())]);
    let table = user.run(
        "\"$SOURCE/build/torch/bin/python\" \"$SOURCE/benches/torch/workloads.py\" tree/lib/libnccl.so.2 --tree tree \\
             --rehearse --ranks 2 --batches 2 --tokens 8 --turns 1 --patience 900",
    );
    assert_eq!(table.matches("| agree |").count(), 2, "{table}");
}

#[test]
#[ignore = "needs CMake and pkg-config"]
fn cmake_and_pkg_config_find_a_tree_that_has_moved() {
    let user = User::new();
    tree::make(&["install", &format!("PREFIX={}", user.path("first").display())]);
    fs::rename(user.path("first"), user.path("tree")).unwrap();
    user.bench("tree/bin/farside", vec![]);
    user.run(&format!(
        "cmake -S \"$SOURCE/tests/packages\" -B out -DCMAKE_PREFIX_PATH=\"$PWD/tree\" -DSOURCE=\"$SOURCE\" -DRIG='{}'
         cmake --build out",
        rig::folder().display()
    ));
    assert_averages(&user.run("tree/bin/farside run -n 2 out/all_reduce"));
    // The program finds the library without the launcher's help.
    let mut ring = user.shell("tree/bin/farside run -n 2 env -u FARSIDE_LIBRARY out/ring");
    succeed(ring.envs(rig::environment()).env("ROCSHMEM_HEAP_SIZE", "16M"));

    let build = "export PKG_CONFIG_PATH=\"$PWD/tree/lib/pkgconfig\"
                 build() { cc \"$SOURCE/examples/$1\" $(pkg-config --cflags --libs $2) -o program; }";
    for name in ["nccl", "rccl"] {
        assert_averages(&user.run(&format!("{build}; build all_reduce.c {name}; tree/bin/farside run -n 2 ./program")));
    }
    user.run(&format!("{build}; build shmem/sort.c farside; tree/bin/farside run -n 2 ./program"));
    assert!(user.run(&format!("{build}; pkg-config --libs rocshmem")).contains("-lrocshmem -ldl"));
}

#[test]
#[ignore = "builds everything again"]
fn cargo_installs_the_command_and_takes_the_crate_from_git() {
    let user = User::new();
    // Its own Cargo home keeps the checkouts out of the machine's. The crates and the settings are the machine's.
    let cargo = "machine=${CARGO_HOME:-$HOME/.cargo}; export CARGO_HOME=\"$PWD/cargo\"; mkdir -p cargo
                 for shared in registry config config.toml; do
                     [ ! -e \"$machine/$shared\" ] || ln -sfn \"$machine/$shared\" cargo/$shared
                 done
                 export CARGO_TARGET_DIR=\"$PWD/target\" CARGO_PROFILE_DEV_DEBUG=false CARGO_INCREMENTAL=0";
    user.run(&format!(
        "mkdir repository
         tar c -C \"$SOURCE\" --exclude ./target --exclude ./build --exclude ./.git . | tar x -C repository
         (cd repository; git init -q; git add .; git -c user.name=test -c user.email=test@localhost commit -qm all)
         {cargo}
         cargo install --debug --locked --git \"file://$PWD/repository\" --root installed"
    ));
    user.run(&format!(
        "{cargo}
         cargo new --vcs none histogram; cd histogram
         cp \"$SOURCE/examples/histogram.rs\" src/main.rs; cp \"$SOURCE/Cargo.lock\" .
         cargo add fastrand@2; cargo add farside --git \"file://$(dirname \"$PWD\")/repository\"
         cargo build; mv ../target/debug/histogram ../program
         cd ..; rm -rf repository target cargo"
    ));
    user.bench("installed/bin/farside", vec![]);
    user.preload("installed/bin/farside", "\"$(echo cache/tree-*)\"");
    user.run("installed/bin/farside run -n 2 ./program");
}

#[test]
fn compiling_ahead_refuses_what_is_no_compiler_or_target() {
    let compiler = stand_in_compiler().display().to_string();
    for (argument, cause) in [
        ("sm_90".to_owned(), "give a compiler's path and its targets"),
        ("/no/such/libnvrtc.so.13=sm_90".to_owned(), "is not a file"),
        ("/bin/sh=sm_90".to_owned(), "neither libnvrtc nor libhiprtc"),
        (format!("{compiler}=sm_90,gfx942"), "gfx942 is no target of libnvrtc.so.13"),
        (format!("{compiler}= ,"), "give a compiler's path and its targets"),
    ] {
        let output = tree::farside().args(["compile", &argument]).output().unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(2) && errors.contains(cause), "{argument}: {errors}");
    }
    assert!(succeed(tree::farside().arg("compile")).contains("this node has no GPU"));
}
