//! The function tables and the compiler's driver, against NVIDIA's and AMD's own headers and compilers.

#[path = "common/toolkits.rs"]
mod toolkits;
#[path = "common/tree.rs"]
mod tree;

use std::fmt::Write;
use std::process::Command;

use farside::gpu::api::{self, Api, Rtc};
use farside::gpu::table::{Layout, Signature};
use farside::gpu::{cuda, hip};

/// A C++ type that is passed as the Rust type `name` is. See `tests/gpu/agree.hpp`.
fn shape(name: &str, layouts: &[Layout]) -> String {
    if let Some(target) = name.strip_prefix("*mut ").or(name.strip_prefix("*const ")) {
        return format!("Pointer<{}>", shape(target, layouts));
    }
    let plain = match name {
        "c_void" => "void",
        "u8" | "c_char" => "Integer<1>",
        "c_int" | "c_uint" | "u32" => "Integer<4>",
        "usize" | "u64" | "Raw" | "Stream" => "Integer<8>",
        "f32" => "float",
        "[u8; 16]" => "Bytes<16>",
        _ => layouts.iter().find(|layout| layout.name == name).expect(name).symbol,
    };
    plain.to_owned()
}

/// The calls, constants and structures that only one vendor has.
type Own<'a> = (&'a [Signature], &'a [(i64, &'a [&'a str])], &'a [Layout]);

/// Has the C++ compiler hold one vendor's column of the tables against the headers that `source` includes.
fn agree(source: &str, column: usize, own: Own, includes: &[&str]) {
    let (calls, constants, layouts) = own;
    let mut source = format!("{source}\n#include \"agree.hpp\"\n");
    let shared = Api::SIGNATURES.iter().chain(Rtc::SIGNATURES).map(|row| (row.symbols[column], row));
    for (symbol, row) in shared.chain(calls.iter().map(|row| (row.symbols[0], row))) {
        let shapes: Vec<_> = row.parameters.iter().map(|name| shape(name, layouts)).collect();
        writeln!(source, "static_assert(Call<{}>::fits(&{symbol}));", shapes.join(", ")).unwrap();
    }
    for layout in layouts {
        writeln!(source, "static_assert(sizeof({}) == {});", layout.symbol, layout.bytes).unwrap();
        for (field, offset, bytes) in layout.fields.iter().filter(|field| !field.0.is_empty()) {
            writeln!(source, "FIELD({}, {field}, {offset}, {bytes});", layout.symbol).unwrap();
        }
    }
    // Some constants are pointers, which only a running program can compare.
    source += "int main() {\n";
    let shared = api::CONSTANTS.iter().map(|(value, symbols)| (value, symbols[column]));
    for (value, symbol) in shared.chain(constants.iter().map(|(value, symbols)| (value, symbols[0]))) {
        writeln!(source, "assert((long){symbol} == {value});").unwrap();
    }
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("check.cpp"), source + "}").unwrap();
    let mut compile = Command::new("c++");
    compile
        .current_dir(&folder)
        .args(["-std=c++17", "-w", "check.cpp", "-I"])
        .arg(tree::repository().join("tests/gpu"));
    tree::succeed(compile.args(includes.iter().map(|name| format!("-I{}", toolkits::path(name).display()))));
    tree::succeed(&mut Command::new(folder.path().join("a.out")));
}

#[test]
#[ignore = "needs the toolkits"]
fn the_cuda_tables_agree_with_nvidias_headers() {
    // With this macro, cuda.h declares every version of a function under its symbol's own name.
    let source = "#define __CUDA_API_VERSION_INTERNAL\n#include <cuda.h>\n#include <nvrtc.h>";
    agree(source, 0, (cuda::Calls::SIGNATURES, cuda::CONSTANTS, cuda::LAYOUTS), &["cuda/include"]);
}

#[test]
#[ignore = "needs the toolkits"]
fn the_hip_tables_agree_with_amds_headers() {
    let source = "#define __HIP_PLATFORM_AMD__\n#define __HIP_DISABLE_CPP_FUNCTIONS__\n\
                  #include <hip/hip_runtime_api.h>\n#include <hip/hiprtc.h>\n#include <hsa/hsa_ext_amd.h>";
    let includes = ["hip-headers/usr/include", "hip/include"];
    agree(source, 1, (hip::Calls::SIGNATURES, hip::CONSTANTS, hip::LAYOUTS), &includes);
}

#[test]
#[ignore = "needs the toolkits"]
fn the_real_compilers_find_the_embedded_headers_and_report_errors() {
    // The machine numbers of ELF.
    for (arch, machine) in [("sm_90", 190), ("gfx90a:sramecc+:xnack-", 224)] {
        let compiler = toolkits::compiler(arch);
        let code = compiler.compile(include_str!("gpu/kernels.cu")).unwrap();
        assert_eq!((&code[..4], code[18]), (&b"\x7fELF"[..], machine), "{arch}");
        let error = compiler.compile("int x = undeclared_name;").unwrap_err().to_string();
        assert!(error.contains("undeclared_name"), "{error}");
    }
}

#[test]
#[ignore = "needs the toolkits"]
fn the_real_compilers_build_the_librarys_kernels_for_each_target() {
    // hipRTC 6.3 predates gfx950.
    let amd = ["906", "908", "90a", "942", "1030", "1100", "1101", "1102", "1200", "1201"].map(|n| format!("gfx{n}"));
    let targets = amd.into_iter().chain([75, 80, 90, 100, 120].map(|n| format!("sm_{n}")));
    let types = ["float", "farside::F16", "farside::Bf16", "farside::E4m3", "farside::u8", "double", "farside::u64"];
    for (arch, element) in targets.zip(types.iter().cycle()) {
        let executor =
            format!("#include \"farside/executor.hpp\"\nFARSIDE_EXECUTE({element})\nFARSIDE_BURST_ANY({element})");
        let kernels = [("#include \"farside/on_stream.hpp\"", "farside_on_stream"), (&executor, "farside_execute")];
        for (source, entry) in kernels {
            let code = toolkits::compiler(&arch).compile(source).unwrap_or_else(|error| panic!("{arch}: {error}"));
            assert!(code.windows(entry.len()).any(|name| name == entry.as_bytes()), "{entry} for {arch}");
        }
    }
}
