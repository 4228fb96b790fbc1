//! The tuning table: the text file that `farside tune` writes and later runs read.
//!
//! A row has a link, a number of ranks, a collective, a size and the plan from that size on:
//! `nvlink 8 all-reduce 256K two-hop slots`.

use std::fmt;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use super::KINDS;
use super::variables::plain;
use crate::collective::call::Kind;
use crate::collective::cost::{Advice, Fabric};
use crate::collective::plan::Algorithm;
use crate::gpu::{Info, cache};
use crate::{Error, Result, settings};

/// A larger file is refused.
const MAX_BYTES: usize = 256 << 10;

const LINKS: [(&str, Option<Fabric>); 8] = [
    ("any", None),
    ("cpu", Some(Fabric::Cpu)),
    ("one-gpu", Some(Fabric::OneGpu)),
    ("nvlink", Some(Fabric::Nvlink)),
    ("xgmi", Some(Fabric::Xgmi)),
    ("pcie", Some(Fabric::Pcie)),
    ("host-memory", Some(Fabric::HostMemory)),
    ("network", Some(Fabric::Network)),
];

/// What a table calls a link.
pub fn link_name(link: Option<Fabric>) -> &'static str {
    LINKS.iter().find(|it| it.1 == link).map_or("any", |it| it.0)
}

/// One line of a table.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Row {
    /// The slowest link of the teams that it is for; none for any.
    pub link: Option<Fabric>,
    /// Their size; none for any.
    pub ranks: Option<usize>,
    /// The collective.
    pub kind: Kind,
    /// The size of the larger buffer from which it holds.
    pub from: usize,
    /// The plan.
    pub advice: Advice,
}

/// Rows in any order.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Table(pub Vec<Row>);

impl Table {
    /// Where the table for ranks on this kind of GPU, or on the host, is kept; nowhere if tables are turned off.
    pub fn path(gpu: Option<&Info>) -> Result<Option<PathBuf>> {
        if let Some(path) = settings::TUNING.given()? {
            return Ok((!path.eq_ignore_ascii_case("none")).then(|| path.into()));
        }
        let name = gpu.map_or("host", |gpu| &gpu.name).to_lowercase().replace(|c: char| !c.is_alphanumeric(), "-");
        Ok(cache::folder()?.map(|folder| folder.join(format!("tuning-{name}.txt"))))
    }

    /// The table at [`path`](Self::path), and that path. One that the user did not name need not be there.
    pub fn load(gpu: Option<&Info>) -> Result<Option<(Self, PathBuf)>> {
        let path = Self::path(gpu)?.filter(|path| settings::TUNING.entry.given().is_some() || path.is_file());
        path.map(|path| Ok((Self::read(&path)?, path))).transpose()
    }

    /// Reads a file.
    pub fn read(path: &Path) -> Result<Self> {
        let (mut bytes, name) = (Vec::new(), path.display());
        let read = std::fs::File::open(path).and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes));
        let parsed = match read {
            Err(cause) if cause.kind() == ErrorKind::NotFound => Err(": there is no such tuning table".into()),
            Err(cause) => Err(format!(": cannot read the tuning table ({cause})")),
            Ok(length) if length > MAX_BYTES => {
                Err(format!(": a tuning table has at most {}", settings::show_bytes(MAX_BYTES)))
            }
            Ok(_) => Self::parse(&bytes).map_err(|(line, why)| format!(":{line}: {why}")),
        };
        parsed.map_err(|why| Error::Usage(format!("{name}{why}; mend that, or set FARSIDE_TUNING=none")))
    }

    /// Fails with the number of a line, and what is wrong with it.
    fn parse(bytes: impl AsRef<[u8]>) -> Result<Self, (usize, String)> {
        let (text, ..) = encoding_rs::UTF_8.decode(bytes.as_ref());
        let (mut rows, mut seen) = (Vec::new(), std::collections::HashMap::new());
        for (line, number) in text.replace("\r\n", "\n").split(['\r', '\n']).zip(1..) {
            if line.contains('\0') {
                return Err((number, "this is not UTF-8 text".into()));
            }
            let words = line.split('#').next().unwrap_or_default().split(|c: char| c.is_whitespace() || c == ',');
            let words: Vec<_> = words.filter(|word| !word.is_empty()).collect();
            if !words.is_empty() {
                let row = Row::parse(&words).map_err(|why| (number, why))?;
                if let Some(first) =
                    seen.insert((row.link.map(|link| link as u8), row.ranks, row.kind, row.from), number)
                {
                    return Err((number, format!("line {first} already has a plan for this")));
                }
                rows.push(row);
            }
        }
        Ok(Self(rows))
    }

    /// The rows for one team. Of those for a collective, only the ones that name the team most closely.
    pub(super) fn only(mut self, link: Fabric, ranks: usize) -> Self {
        self.0.retain(|row| row.link.is_none_or(|it| it == link) && row.ranks.is_none_or(|it| it == ranks));
        let (mut closest, closeness) = ([(false, false); KINDS], |row: &Row| (row.link.is_some(), row.ranks.is_some()));
        self.0.iter().for_each(|row| closest[row.kind as usize] = closest[row.kind as usize].max(closeness(row)));
        self.0.retain(|row| closeness(row) == closest[row.kind as usize]);
        self.0.sort_by_key(|row| (row.kind as usize, row.from));
        self
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn starts(&self, kind: Kind) -> impl Iterator<Item = usize> {
        self.0.iter().filter(move |row| row.kind == kind).map(|row| row.from)
    }

    /// After [`only`](Self::only), the advice on a larger buffer of `bytes`.
    pub(super) fn at(&self, kind: Kind, bytes: usize) -> Advice {
        let before = &self.0[..self.0.partition_point(|row| (row.kind as usize, row.from) <= (kind as usize, bytes))];
        before.last().filter(|row| row.kind == kind).map_or(Advice::default(), |row| row.advice)
    }
}

impl Row {
    fn parse(words: &[&str]) -> Result<Self, String> {
        let [link, ranks, kind, from, plan @ ..] = words else {
            return Err("a row has a link, a number of ranks, a collective, a size and a plan".into());
        };
        let link = pick("link", link, LINKS.into_iter())?;
        let ranks = match ranks.parse() {
            _ if plain(ranks) == "any" => None,
            Ok(count @ 1..) => Some(count),
            _ => return Err(format!("the ranks are {:?}: write a whole number, or any", short(ranks))),
        };
        let kind = pick("collective", kind, Kind::ALL[..KINDS].iter().map(|&kind| (kind.name(), kind)))?;
        let is_unit = |unit: &str| matches!(plain(unit).trim_start_matches(['k', 'm', 'g', 't']), "" | "b" | "ib");
        let (size, plan) = match plan {
            [unit, plan @ ..] if is_unit(unit) => (format!("{from} {unit}"), plan),
            _ => (from.to_string(), plan),
        };
        let from =
            settings::bytes(&size).map_err(|wanted| format!("the size is {:?}: write {wanted}", short(&size)))?;
        let plan = plan.join(" ").replace(" =", "=").replace("= ", "=");
        Ok(Self { link, ranks, kind, from, advice: plan.parse()? })
    }
}

fn short(word: &str) -> &str {
    &word[..word.floor_char_boundary(40)]
}

fn pick<T>(what: &str, word: &str, choices: impl Iterator<Item = (&'static str, T)> + Clone) -> Result<T, String> {
    choices.clone().find(|(name, _)| plain(name) == plain(word)).map(|(_, choice)| choice).ok_or_else(|| {
        let names: Vec<_> = choices.map(|(name, _)| name).collect();
        format!("the {what} is {:?}: write one of {}", short(word), names.join(", "))
    })
}

impl std::str::FromStr for Advice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut advice = Self::default();
        for word in text.split(' ') {
            let (none, spelling) = (Self::default(), plain(word));
            let blocks =
                spelling.strip_prefix("blocks=").and_then(|count| count.parse().ok()).filter(|&count| count > 0);
            let part = match &*spelling {
                "auto" => none,
                "onehop" => Self { algorithm: Some(Algorithm::OneHop), ..none },
                "twohop" => Self { algorithm: Some(Algorithm::TwoHop), ..none },
                "packets" | "slots" => Self { packets: Some(spelling == "packets"), ..none },
                _ if blocks.is_some() => Self { blocks, ..none },
                _ => {
                    let wanted = "auto, or any of one-hop, two-hop, packets, slots and blocks=N, up to 255";
                    return Err(format!("the plan has {:?}: write {wanted}", short(word)));
                }
            };
            if part.or(advice) != advice.or(part) {
                return Err(format!("the plan has {word:?} as well as {advice}: leave one out"));
            }
            advice = advice.or(part);
        }
        Ok(advice)
    }
}

impl fmt::Display for Advice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let words = [
            self.algorithm.map(|algorithm| algorithm.name().to_owned()),
            self.packets.map(|packets| if packets { "packets" } else { "slots" }.to_owned()),
            self.blocks.map(|blocks| format!("blocks={blocks}")),
        ];
        let words: Vec<_> = words.into_iter().flatten().collect();
        if words.is_empty() { f.pad("auto") } else { f.pad(&words.join(" ")) }
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "# link      ranks  collective      from  plan")?;
        for Row { link, ranks, kind, from, advice } in &self.0 {
            let link = link_name(*link);
            let ranks = ranks.map_or("any".into(), |ranks| ranks.to_string());
            let power = if *from == 0 { 0 } else { (from.trailing_zeros() as usize / 10).min(3) };
            let from = format!("{}{}", from >> (10 * power), ["", "K", "M", "G"][power]);
            writeln!(f, "{link:<11} {ranks:>5}  {:<14} {from:>5}  {advice}", kind.name())?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: &str =
        "xgmi 8 all-reduce 0 one-hop packets\nxgmi 8 all-reduce 64K two-hop blocks=12\nany any reduce 100 auto\n";

    #[test]
    fn a_table_reads_the_same_however_it_is_typed_or_printed() {
        let typed = "\u{feff}# mine\r\n\r\n XGMI\t8 AllReduce 0 Packets, one_hop # small\r\
                     xgmi,8,all_reduce,64 KiB,two-hop blocks = 12\nAny  any\u{a0}reduce 100 B auto";
        let table = Table::parse(SAMPLE).unwrap();
        assert_eq!(table.0[1].advice, Advice { algorithm: Some(Algorithm::TwoHop), packets: None, blocks: Some(12) });
        assert_eq!((table.0.len(), table.0[1].from), (3, 65536));
        assert_eq!([Table::parse(typed), Table::parse(table.to_string())], [Ok(table.clone()), Ok(table)]);
    }

    #[test]
    fn a_broken_row_is_named_by_its_line() {
        for (row, words) in [
            ("wire 8 reduce 0 auto", "the link is \"wire\""),
            ("cpu 0 reduce 0 auto", "the ranks are \"0\""),
            ("cpu 8 barrier 0 auto", "the collective is \"barrier\""),
            ("cpu 8 reduce big auto", "the size is \"big\""),
            ("cpu 8 reduce 1,5K auto", "the plan has \"5K\""),
            ("cpu 8 reduce 0", "the plan has \"\""),
            ("cpu 8 reduce 0 blocks=0", "the plan has \"blocks=0\""),
            ("cpu 8 reduce 0 one-hop two-hop", "leave one out"),
            ("cpu 8", "a row has"),
            ("c\0p\0u\0", "not UTF-8"),
            ("xgmi 8 all-reduce 65536 slots", "line 2 already"),
        ] {
            let (line, why) = Table::parse(format!("{}{row}", SAMPLE.replace('\n', "\r\n"))).unwrap_err();
            assert!(line == 4 && why.contains(words), "{row}: line {line}: {why}");
        }
    }

    #[test]
    fn the_rows_that_name_a_team_most_closely_count() {
        let table = Table::parse(format!("any any all-reduce 1M slots\n{SAMPLE}")).unwrap();
        let plan = |ranks, kind, bytes| table.clone().only(Fabric::Xgmi, ranks).at(kind, bytes).to_string();
        assert_eq!(
            [65535, 2 << 20].map(|bytes| plan(8, Kind::AllReduce, bytes)),
            ["one-hop packets", "two-hop blocks=12"]
        );
        assert_eq!([65535, 2 << 20].map(|bytes| plan(4, Kind::AllReduce, bytes)), ["auto", "slots"]);
        assert_eq!(plan(8, Kind::Broadcast, 1 << 30), "auto");
    }
}
