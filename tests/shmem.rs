//! The OpenSHMEM face, through the installed wrappers, headers and library. The programs are in `tests/shmem/`.

#[path = "common/shapes.rs"]
mod shapes;
#[path = "common/tree.rs"]
mod tree;

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

fn tool(name: &str) -> Command {
    let mut command = Command::new("timeout");
    command.arg("600").arg(tree::root().join("bin").join(name)).current_dir(tree::repository());
    command.env("NCCL_SOCKET_IFNAME", "lo");
    command
}

fn build(source: &str, flags: &[&str]) -> PathBuf {
    let name = format!("{source}{}", flags.concat()).replace(['/', '.'], "_");
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    let mut compiler = tool(if source.ends_with(".c") { "oshcc" } else { "oshc++" });
    tree::succeed(compiler.args(["-Wall", "-Wextra", "-Werror", source, "-o"]).arg(&program).args(flags));
    program
}

/// Runs `program` on `pes`, of which `per_node` share each node.
fn job(program: &Path, pes: usize, per_node: usize) -> Command {
    let mut command = tool("oshrun");
    let script = format!(r#"FARSIDE_HOST_ID=node$((FARSIDE_RANK / {per_node})) exec "$0" "$@""#);
    command.args(["-np", &pes.to_string(), "sh", "-c", &script]).arg(program);
    command
}

/// A job of `program` in each shape.
fn spread(program: &Path) -> [Command; shapes::SPREAD.len()] {
    shapes::SPREAD.map(|(pes, per_node, transport)| {
        let mut job = job(program, pes, per_node);
        job.env("FARSIDE_TRANSPORT", transport);
        job
    })
}

fn sorted_lines(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort();
    lines
}

macro_rules! scenarios {
    ($($program:ident: $($name:ident),*;)*) => {$(
        mod $program {
            use super::*;
            static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| build(concat!("tests/shmem/", stringify!($program), ".c"), &[]));
            $(#[test]
            fn $name() {
                for (pes, per_node) in [(1, 1), (4, 4), (3, 2)] {
                    tree::succeed(job(&PROGRAM, pes, per_node).arg(stringify!($name)));
                }
            })*

            #[test]
            #[ignore = "starts many processes"]
            fn over_tcp_and_across_nodes() {
                for name in [$(stringify!($name)),*] {
                    for mut job in spread(&PROGRAM) {
                        tree::succeed(job.arg(name));
                    }
                }
            }
        }
    )*};
}

scenarios! {
    types:
        every_type_is_put_got_and_exchanged,
        every_atomic_changes_its_word_alone,
        waits_and_tests_follow_the_type_and_the_mask,
        every_reduction_folds_in_the_order_of_the_pes;
    behaviour:
        variables_are_symmetric_and_untouched_ones_cost_nothing,
        a_forked_child_has_its_own_variables,
        init_is_counted_and_may_follow_finalize,
        the_heap_is_reused_resized_and_refuses_what_does_not_fit,
        teams_split_translate_and_end,
        an_active_set_involves_its_members_alone,
        collectives_are_right_at_every_size,
        a_lock_excludes_and_completes,
        strides_may_run_backwards,
        threads_share_contexts_and_run_collectives_of_different_teams,
        nonblocking_reads_return_while_their_target_is_stopped,
        the_target_need_not_call;
}

#[test]
fn a_wide_team_collects_scans_allocates_and_splits_as_a_small_one_does() {
    let program = build("tests/shmem/wide.c", &[]);
    tree::succeed(job(&program, 19, 4).arg("is_right"));
    let output = job(&program, 19, 4).arg("allocates_unevenly").output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(
        !output.status.success() && errors.contains("not 8 on rank 0") && errors.contains("16 on rank 13"),
        "{errors}"
    );
}

#[test]
fn a_pe_that_ends_without_joining_is_named() {
    let program = build("tests/shmem/wide.c", &["-O0"]);
    let mut job = tool("oshrun");
    job.args(["-np", "3", "sh", "-c", "[ $FARSIDE_RANK = 1 ] || exec \"$0\" is_right"]).arg(program);
    let output = job.output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(1) && errors.contains("shmem_init: rank 1 (pid"), "{errors}");
    assert!(errors.contains("has ended, and did not join"), "{errors}");
}

#[test]
#[ignore = "needs valgrind"]
fn valgrind_finds_nothing() {
    let program = build("tests/shmem/types.c", &["-g"]);
    let mut job = job("valgrind".as_ref(), 2, 2);
    tree::succeed(job.args(tree::VALGRIND).arg(program).arg("every_atomic_changes_its_word_alone"));
}

#[test]
fn variables_are_symmetric_however_the_program_is_linked() {
    for flags in [&["-no-pie"][..], &["-Wl,-z,now"], &["-Wl,-z,norelro"]] {
        let program = build("tests/shmem/behaviour.c", flags);
        tree::succeed(job(&program, 2, 2).arg("variables_are_symmetric_and_untouched_ones_cost_nothing"));
    }
}

static ENDINGS: LazyLock<PathBuf> = LazyLock::new(|| build("tests/shmem/endings.c", &[]));

/// The status, output and errors of a scenario of `endings.c` on three PEs.
fn ending(name: &str, per_node: usize) -> (Option<i32>, String, String) {
    let output = job(&ENDINGS, 3, per_node).arg(name).output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    (output.status.code(), out, err)
}

#[test]
fn a_wrong_call_ends_the_job_and_names_the_pe_the_call_and_the_cause() {
    for (name, call, cause) in [
        ("pe_out_of_range", "PE 1: shmem_long_p:", "PE 3 is out of range"),
        ("negative_pe", "PE 1: shmem_long_atomic_inc:", "PE -1 is out of range"),
        ("stack_address", "PE 1: shmem_putmem:", "is not symmetric"),
        ("past_the_end", "PE 1: shmem_getmem:", "past the end"),
        ("misaligned_atomic", "PE 1: shmem_int_atomic_inc:", "not aligned"),
        ("bad_comparison", "PE 1: shmem_long_wait_until:", "17 is no SHMEM_CMP_"),
        ("lock_taken_twice", "PE 1: shmem_set_lock:", "already holds the lock"),
        ("lock_not_held", "PE 1: shmem_clear_lock:", "is not held"),
        ("lock_not_zero", "PE 1: shmem_set_lock:", "was not zero"),
        ("double_free", "PE 1: shmem_free:", "is freed"),
        ("different_sizes", ": shmem_malloc:", "and 200 on rank 1"),
        ("different_counts", ": shmem_long_sum_reduce:", "all-reduce of 2 i64"),
        ("one_empty", ": shmem_long_sum_reduce:", "all-reduce of 3 i64"),
        ("different_bitwise_operations", ": shmem_uint_", "\"or_reduce of 99 u32\" on rank 1"),
        ("different_types_of_one_size", "_sum_inscan:", "\"sum_inscan of 1 f64\" on rank 1"),
        ("different_calls", ": shmem_", "all must call the same"),
        ("destroyed_context", "PE 1: shmem_ctx_long_p:", "has been destroyed"),
        ("after_finalize", "PE 1: shmem_barrier_all:", "not initialized"),
        ("early_exit", ": shmem_long_wait_until:", "PE 1 exited without calling shmem_finalize"),
    ] {
        for per_node in [3, 1] {
            let (status, _, errors) = ending(name, per_node);
            let said = errors.lines().any(|line| line.contains(call) && line.contains(cause));
            assert!(status == Some(1) && said, "{name} ended with {status:?}:\n{errors}");
        }
    }
}

#[test]
fn waits_for_a_write_and_for_a_lock_are_reported_and_then_finish() {
    let mut command = job(&ENDINGS, 3, 2);
    command.arg("stalled").env("FARSIDE_STALL_TIMEOUT", "200ms").stdin(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    let (mut errors, mut text) = (BufReader::new(child.stderr.take().unwrap()), String::new());
    let has = |text: &str, who, what| text.lines().any(|line| line.starts_with(who) && line.ends_with(what));
    while !has(&text, "  rank 1 (", "s for a peer's write to a variable") || !has(&text, "  rank 2 (", "s for a lock") {
        assert!(errors.read_line(&mut text).unwrap() > 0, "{text}");
    }
    drop(child.stdin.take());
    text += &std::io::read_to_string(errors).unwrap();
    assert!(child.wait().unwrap().success(), "{text}");
}

#[test]
fn a_global_exit_ends_all_with_its_status_and_loses_no_output() {
    for (name, expected, per_node) in [
        ("global_exit_0", 0, 3),
        ("global_exit_7", 7, 3),
        ("global_exit_7", 7, 1),
        ("global_exit_with_a_slow_pe", 7, 3),
    ] {
        let (status, output, errors) = ending(name, per_node);
        assert_eq!((status, sorted_lines(&output)), (Some(expected), vec!["handler", "line 0", "line 1", "line 2"]));
        assert!(!errors.contains("PE"), "{errors}");
    }
}

#[test]
fn a_program_that_forgets_to_finalize_still_finishes() {
    let (status, output, errors) = ending("no_finalize", 3);
    assert_eq!((status, sorted_lines(&output), &*errors), (Some(0), vec!["done 0", "done 1", "done 2"], ""));
}

#[test]
fn a_profiler_sees_the_programs_calls_alone_and_variables_are_heeded() {
    let program = build("tests/shmem/profiled.cpp", &["-pedantic"]);
    assert_eq!(tree::succeed(&mut job(&program, 2, 2)), "7 1 1\n7 1 1\n");
    let text = tree::succeed(tool("oshrun").args(["-x", "SMA_INFO=1", "-x", "SMA_SYMMETRIC_SIZE=3.1M"]).arg(&program));
    assert!(text.contains("OpenSHMEM 1.6") && text.contains(r#"SMA_SYMMETRIC_SIZE = "3.1M""#), "{text}");
    let refused = job(&program, 2, 2).env("SHMEM_SYMMETRIC_SIZE", "lots").output().unwrap();
    assert!(!refused.status.success() && String::from_utf8_lossy(&refused.stderr).contains("SHMEM_SYMMETRIC_SIZE is"));
}

#[test]
fn the_examples_check_their_own_results() {
    for name in ["histogram", "stencil", "sort"] {
        let program = build(&format!("examples/shmem/{name}.c"), &["-std=c11", "-pedantic", "-O1"]);
        for (pes, per_node) in [(1, 1), (3, 2)] {
            assert!(tree::succeed(&mut job(&program, pes, per_node)).ends_with(": right\n"));
        }
    }
}

#[test]
#[ignore = "starts many processes"]
fn the_examples_work_over_tcp_and_across_nodes() {
    for name in ["histogram", "stencil", "sort"] {
        for mut job in spread(&build(&format!("examples/shmem/{name}.c"), &["-O2"])) {
            assert!(tree::succeed(&mut job).ends_with(": right\n"));
        }
    }
}

#[test]
fn the_headers_declare_what_the_library_exports() {
    let header = tree::succeed(tool("oshcc").args(["-std=c99", "-E", "-P", "include/pshmem.h"]));
    let library =
        tree::succeed(Command::new("nm").args(["-D", "--defined-only"]).arg(tree::root().join("lib/libfarside.so")));
    let names = |text: &str| -> BTreeSet<_> {
        let words = text.split(|c: char| !c.is_alphanumeric() && c != '_');
        words
            .filter(|word| word.trim_start_matches('p').starts_with("shmem_") && !word.ends_with("_t"))
            .map(String::from)
            .collect()
    };
    let (declared, exported) = (names(&header), names(&library));
    assert_eq!(declared.symmetric_difference(&exported).collect::<Vec<_>>(), Vec::<&String>::new());
    assert!(declared.contains("pshmem_ctx_put128_signal_nbi"));
}

/// The name in calls, the C type, its basic type, and the families, for each row of the table of types.
macro_rules! types {
    ($($name:ident $c:literal $basic:literal $T:ty: $($family:ident)*;)*) => {
        const TYPES: &[(&str, &str, &str, &[&str])] = &[$((stringify!($name), $c, $basic, &[$(stringify!($family)),*])),*];
    };
}
include!("../src/abi/shmem/types.rs");

#[test]
fn the_header_of_types_follows_the_table() {
    let families: BTreeSet<_> = TYPES.iter().flat_map(|row| row.3).collect();
    let mut text = String::from(
        "/* Generated from src/abi/shmem/types.rs. For each family, X(name, type, A) of all its types, and of those\n \
         * that C can tell apart. */\n",
    );
    let mut define = |name: String, items: Vec<String>| {
        let lines: Vec<_> = items.chunks(4).map(|line| line.join(" ")).collect();
        text += &format!("#define FARSIDE_SHMEM_{name} \\\n  {}\n", lines.join(" \\\n  "));
    };
    define("FAMILIES(X)".into(), families.iter().map(|family| format!("X(_{})", family.to_uppercase())).collect());
    for family in families {
        let all: Vec<_> = TYPES.iter().filter(|row| row.3.contains(family)).collect();
        let distinct = all.iter().copied().filter(|&row| all.iter().find(|other| other.2 == row.2) == Some(&row));
        for (list, rows) in [("TYPES", all.clone()), ("DISTINCT", distinct.collect())] {
            let items = rows.iter().map(|(name, c, ..)| format!("X(_{name}, {c}, A)"));
            define(format!("{list}_{}(X, A)", family.to_uppercase()), items.collect());
        }
    }
    let path = tree::repository().join("include/farside/shmem_types.h");
    if std::env::var_os("FARSIDE_REGENERATE").is_some() {
        std::fs::write(&path, &text).unwrap();
    }
    assert!(std::fs::read_to_string(&path).is_ok_and(|old| old == text), "{path:?} is stale: set FARSIDE_REGENERATE=1");
}
