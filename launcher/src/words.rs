//! The words by which a command line names types, operations and other choices.

use farside::device::element::{DataType, Op};

pub const TYPES: [(&str, DataType); 12] = {
    use DataType::*;
    let [i8, u8, i32, u32, i64, u64] = [("i8", I8), ("u8", U8), ("i32", I32), ("u32", U32), ("i64", I64), ("u64", U64)];
    [
        i8,
        u8,
        i32,
        u32,
        i64,
        u64,
        ("f16", F16),
        ("f32", F32),
        ("f64", F64),
        ("bf16", Bf16),
        ("e4m3", E4m3),
        ("e5m2", E5m2),
    ]
};

pub const OPS: [(&str, Op); 6] = [
    ("sum", Op::Sum),
    ("prod", Op::Prod),
    ("max", Op::Max),
    ("min", Op::Min),
    ("avg", Op::Avg),
    ("premulsum", Op::PreMulSum),
];

/// Turns what a setting's parser wants into advice.
pub fn wanting<T>(parsed: Result<T, String>) -> Result<T, String> {
    parsed.map_err(|wanted| format!("give {wanted}"))
}

/// What NCCL, MPI and PyTorch call some of the choices.
const SYNONYMS: [(&str, &[&str]); 13] = [
    ("i8", &["int8"]),
    ("u8", &["uint8"]),
    ("i32", &["int32", "int"]),
    ("u32", &["uint32"]),
    ("i64", &["int64"]),
    ("u64", &["uint64"]),
    ("f16", &["float16", "fp16", "half"]),
    ("f32", &["float32", "fp32", "float"]),
    ("f64", &["float64", "fp64", "double"]),
    ("bf16", &["bfloat16"]),
    ("prod", &["product"]),
    ("avg", &["mean"]),
    ("broadcast", &["bcast"]),
];

/// Case, `-`, `_` and the choice of synonym do not matter.
fn plain(text: &str) -> String {
    let word = text.trim().to_lowercase().replace(['-', '_'], "");
    SYNONYMS.iter().find(|(_, others)| others.contains(&&*word)).map_or(word, |(own, _)| (*own).to_owned())
}

/// The choice that `text` names.
pub fn pick_one<T: Copy>(text: &str, choices: &[(impl AsRef<str>, T)]) -> Result<T, String> {
    let names = || Vec::from_iter(choices.iter().map(|choice| choice.0.as_ref())).join(", ");
    let chosen = choices.iter().find(|choice| plain(choice.0.as_ref()) == plain(text));
    chosen.map(|choice| choice.1).ok_or_else(|| format!("give {}", names()))
}

/// The choice that `text` names, or all of them for the word `all`.
pub fn pick<T: Copy>(text: &str, choices: &[(impl AsRef<str>, T)], all: &str) -> Result<Vec<T>, String> {
    if plain(text) == all {
        return Ok(choices.iter().map(|choice| choice.1).collect());
    }
    pick_one(text, choices).map(|choice| vec![choice]).map_err(|advice| format!("{advice} or {all}"))
}
