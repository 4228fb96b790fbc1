//! Device code through the real compilers, for GPUs that are not at hand.

#[path = "common/toolkits.rs"]
mod toolkits;
#[path = "common/tree.rs"]
mod tree;

use std::process::Command;

/// Targets, and the instructions that a release and an acquire at system scope need on them, by the memory model in
/// LLVM's guide to the AMDGPU back end.
const AMD: [(&[&str], &str, &[&str]); 5] = [
    (&["gfx906", "gfx908"], "s_waitcnt vmcnt(0)", &["buffer_wbinvl1_vol"]),
    (&["gfx90a"], "buffer_wbl2", &["buffer_invl2", "buffer_wbinvl1_vol"]),
    (&["gfx942", "gfx950"], "buffer_wbl2 sc0 sc1", &["buffer_inv sc0 sc1"]),
    (&["gfx1030", "gfx1100", "gfx1101", "gfx1102"], "s_waitcnt_vscnt null, 0x0", &["buffer_gl1_inv", "buffer_gl0_inv"]),
    (&["gfx1200", "gfx1201"], "global_wb scope:SCOPE_SYS", &["global_inv scope:SCOPE_SYS"]),
];

const CALLS: &str = include_str!("device/calls.cu");
const EXECUTOR: &str = "#include \"farside/executor.hpp\"\nFARSIDE_EXECUTE(Bf16)\nFARSIDE_BURST(Bf16)\nFARSIDE_EXECUTE_ANY(Bf16)\nFARSIDE_BURST_ANY(Bf16)\nFARSIDE_TIERS(Bf16)";
const ON_STREAM: &str = "#include \"farside/on_stream.hpp\"";

fn clang(target: &str) -> Command {
    let mut command = Command::new("clang-22");
    command.args(["-std=c++17", "-O3", "-Wall", "-Wextra", "-Werror", "-Idevice"]);
    command.arg(format!("--offload-arch={target}")).current_dir(tree::repository());
    command
}

/// The instructions of one function in a disassembly.
fn body<'a>(listing: &'a str, name: &str) -> &'a str {
    let (_, rest) = listing.split_once(&format!("<{name}>:")).unwrap_or_else(|| panic!("{name} is missing"));
    rest.split_once(">:").map_or(rest, |(body, _)| body)
}

#[test]
#[ignore = "needs clang-22"]
fn amd_code_has_the_cache_operations_it_needs_and_no_spills() {
    let folder = tempfile::tempdir().unwrap();
    let (source, object) = (folder.path().join("all.cu"), folder.path().join("all.co"));
    std::fs::write(&source, format!("{CALLS}\n{ON_STREAM}\n{EXECUTOR}\n")).unwrap();
    for (targets, release, acquires) in AMD {
        for target in targets {
            let flags = ["-x", "hip", "--cuda-device-only", "--no-gpu-bundle-output", "-nogpuinc", "-nogpulib"];
            tree::succeed(clang(target).args(flags).arg(&source).arg("-o").arg(&object));
            let listing = tree::succeed(Command::new("llvm-objdump-22").arg("-d").arg(&object));
            // Each must stand between the accesses that it orders.
            for kernel in ["bare_signal", "bare_sync", "farside_execute"] {
                let (_, after) =
                    body(&listing, kernel).split_once(release).unwrap_or_else(|| panic!("{target} {kernel}"));
                assert!(after.contains("global_store"), "{target}: {kernel} stores nothing after {release}");
            }
            for acquire in acquires {
                for kernel in ["bare_wait", "bare_sync", "farside_execute"] {
                    let (before, _) =
                        body(&listing, kernel).rsplit_once(acquire).unwrap_or_else(|| panic!("{target} {kernel}"));
                    assert!(before.contains("global_load"), "{target}: {kernel} loads nothing before {acquire}");
                }
                assert!(!body(&listing, "bare_store").contains(acquire), "{target}: a plain store has {acquire}");
            }
            // One wave signals for the block, so every wave's stores have ended when it reaches a barrier.
            if target.starts_with("gfx9") {
                for before in body(&listing, "farside_execute").rsplit("s_barrier").skip(1) {
                    let since = before.rsplit("global_store").next().unwrap();
                    assert!(since.contains("vmcnt(0)"), "{target}: a barrier does not wait for stores");
                }
            }
            // The lane that stops reports it before its neighbours start to wait.
            let (before, _) = body(&listing, "one_lane_exits").split_once("s_sleep").unwrap();
            assert!(before.contains("global_atomic_swap"), "{target}: a wait comes before the exit");
            // PCIe carries only add, swap and compare-and-swap.
            for bitwise in ["atomic_and", "atomic_or", "atomic_xor"] {
                assert!(!body(&listing, "words_and_contexts").contains(&format!("global_{bitwise}")), "{target}");
            }
            let notes = tree::succeed(Command::new("llvm-readelf-22").arg("--notes").arg(&object));
            let field = |name| notes.lines().filter_map(move |line| Some(line.trim().strip_prefix(name)?.trim()));
            let kernels = field(".name:").zip(field(".vgpr_spill_count:").zip(field(".private_segment_fixed_size:")));
            assert!(kernels.clone().count() > 10, "{notes}");
            for (kernel, (spills, stack)) in kernels {
                // A call within a call keeps its return address there.
                assert!(spills == "0" && stack.parse::<u32>().unwrap() <= 16, "{target} {kernel}: {spills}, {stack}");
            }
        }
    }
}

#[test]
#[ignore = "needs the vendors' toolkits"]
fn the_run_time_compilers_take_the_header_without_a_standard_library() {
    for target in ["sm_75", "sm_90", "gfx942"] {
        let code = toolkits::compiler(target)
            .compile(&format!("{CALLS}\n{ON_STREAM}\n{EXECUTOR}\n"))
            .unwrap_or_else(|error| panic!("{error}"));
        assert!(code.windows(20).any(|name| name == b"ROCSHMEM_CTX_DEFAULT"), "{target}");
    }
}

/// hipcc is a wrapper that runs clang so, with AMD's headers.
#[test]
#[ignore = "needs clang-22 and the vendors' toolkits"]
fn hip_programs_build_with_and_without_relocatable_device_code() {
    let folder = tempfile::tempdir().unwrap();
    let sources = ["examples/kernels/ring.cu", "tests/device/library.cu"];
    let objects = ["ring.o", "library.o"].map(|name| folder.path().join(name));
    for mode in ["-fgpu-rdc", "-fno-gpu-rdc"] {
        for (source, object) in sources.iter().zip(&objects) {
            let mut compile = clang("gfx942");
            compile.arg(format!("--rocm-path={}", toolkits::path("hip-headers/usr").display()));
            compile
                .arg(format!("--rocm-device-lib-path={}", toolkits::path("device-libs/lib/amdgcn/bitcode").display()));
            // Those headers are older than this compiler.
            compile.arg("-D__AMDGCN_WAVEFRONT_SIZE=64");
            tree::succeed(compile.args([mode, "-fPIC", "-c", "-x", "hip", source, "-o"]).arg(object));
        }
        let (program, runtime) = (folder.path().join("ring"), toolkits::path("hip/lib"));
        let mut link = clang("gfx942");
        link.args([mode, "--hip-link", "-nogpulib", "-no-hip-rt", "-Wno-unused-command-line-argument"]).args(&objects);
        link.arg(tree::root().join("lib/librocshmem.a")).arg(runtime.join("libamdhip64.so.6"));
        tree::succeed(link.args(["--driver-mode=g++", "-Wl,--allow-shlib-undefined", "-o"]).arg(&program));
        // The runtime finds each translation unit's copy of the state by its symbol in the code object.
        let image = std::fs::read(&program).unwrap();
        assert!(image.windows(13).filter(|name| name == b"farside_state").count() >= 2 * sources.len(), "{mode}");
    }
}
