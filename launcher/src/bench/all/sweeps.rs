//! NCCL's calls on GPUs: runs of `farside bench`, in which the peer and the floor take turns within the processes.

use std::path::PathBuf;

use super::parts::farside;
use super::programs::nccl_name;
use super::results::{Part, Results, Row, Transport};
use super::runner::Runner;
use super::{Arguments, chooses};
use crate::bench::case::Twists;
use crate::bench::options::COLLECTIVES;
use crate::bench::report::{FLOOR, OURS, PEER};
use crate::bench::{self, name};

/// Each is what to run, the ranks unless others are asked for, the range of sizes, and more options.
type Sweep = (&'static str, &'static str, [usize; 2], &'static str);
const MAPPED: [Sweep; 3] = [
    ("", "2,4,8", [1 << 10, 256 << 20], "--factor 8 --modes plain,graph,window --floor"),
    ("untuned", "3,7", [4, 1 << 30], "--random 48 --nodes 1"),
    ("start-up", "4", [4, 4], "--modes plain"),
];
const NETWORK: [Sweep; 1] = [("", "2,4", [1 << 10, 32 << 20], "--factor 32 --modes plain --nodes all")];

pub fn run(arguments: &Arguments, part: Part, peer: &Result<PathBuf, String>, runner: &Runner, results: &mut Results) {
    let calls = Vec::from_iter(COLLECTIVES.map(name).into_iter().filter(|call| chooses(&arguments.calls, &**call)));
    let (ranks, json) = (Vec::from_iter(arguments.ranks.iter().map(usize::to_string)), runner.folder.join("rows.json"));
    peer.as_ref().err().inspect(|why| results.lack("NCCL or RCCL", why));
    for &(word, usual, sizes, more) in if part.transport == Transport::Mapped { &MAPPED[..] } else { &NETWORK } {
        let what = match word {
            // The whole of `untuned` has its own start-up.
            "untuned" if arguments.calls.is_empty() => word.into(),
            "start-up" if arguments.calls.contains(&word) => word.into(),
            "untuned" | "" if !calls.is_empty() => format!("{word} {}", calls.join(",")),
            _ => continue,
        };
        let [least, most] = sizes.map(|size| size.min(arguments.largest));
        let ranks = if ranks.is_empty() { usual.into() } else { ranks.join(",") };
        let words = format!("bench {what} -n {ranks} --sizes {least}..{most} {more} --seed {}", arguments.seed);
        runner.show(words.clone());
        let sweep = |peer: Option<&PathBuf>| {
            let mut command = farside(&runner.farside, part.transport);
            command.args(words.split_whitespace()).args(["--mps=never", "--json"]).arg(&json);
            peer.inspect(|peer| _ = command.arg("--against").arg(peer));
            command.env("NCCL_IB_DISABLE", if part.transport == Transport::Verbs { "0" } else { "1" });
            command.envs((part.transport != Transport::Plugin).then_some(("NCCL_NET_PLUGIN", "none")));
            _ = std::fs::remove_file(&json);
            let outcome = runner.run(&mut command);
            let rows: Vec<bench::Row> =
                serde_json::from_slice(&std::fs::read(&json).unwrap_or_default()).unwrap_or_default();
            (outcome, rows)
        };
        let (mut outcome, mut rows) = sweep(peer.as_ref().ok());
        // An older NCCL does not start with several ranks on a GPU.
        if let (Err(why), Ok(peer), []) = (&outcome, peer, &rows[..]) {
            results.lack(format!("{} beside `{words}`", nccl_name(peer)), why);
            (outcome, rows) = sweep(None);
        }
        let explained = |row: &bench::Row| row.failure.is_some() || row.is_wrong();
        outcome.err().filter(|_| !rows.iter().any(explained)).inspect(|why| results.fail(format!("`{words}`"), why));
        add(rows, part, peer.as_deref().map_or("", nccl_name), results);
    }
}

/// Adds rows of `farside bench`. Those that cross nodes count for TCP, unless `part` has another network.
pub fn add(rows: Vec<bench::Row>, part: Part, peer: &str, results: &mut Results) {
    for row in rows {
        let cell = |name| row.cells.iter().find(|cell| cell.contender == name);
        let time = |name| cell(name).filter(|cell| cell.wrong_bytes == 0).map(|cell| cell.microseconds.max(1e-6));
        match (&row.failure, &row.refusal) {
            (Some(why), _) if why.starts_with(OURS) => results.fail(&row.case, why),
            (Some(why), _) | (_, Some(why)) => results.lack(format!("part of {}", row.case), why),
            _ if cell(PEER).is_some() && time(PEER).is_none() => results.lack(peer, format!("{} is wrong", row.case)),
            _ => {}
        }
        let Some(ours) = cell(OURS) else { continue };
        let round = row.ranks.is_power_of_two() && row.bytes.is_power_of_two();
        let (transport, variant) = match part.transport {
            transport if row.twists.nodes > 1 => (transport.max(Transport::Tcp), String::new()),
            transport if round && row.twists == Twists::NONE => (transport, name(row.mode)),
            transport => (transport, "untuned".into()),
        };
        results.rows.push(Row {
            part: Part { transport, ..part },
            variant,
            call: name(row.collective),
            ranks: row.ranks,
            bytes: row.bytes,
            case: row.case.clone(),
            farside: ours.microseconds.max(1e-6),
            peer: time(PEER).map(|time| (peer.into(), time)),
            floor: time(FLOOR),
            target: row.target,
            probe: None,
            wrong: ours.wrong_bytes > 0,
        });
    }
}
