//! MSCCL files run with the reference's results, and broken ones are refused with the step at fault.

use farside::collective::msccl::Program;
use farside::collective::{Kind, Options};
use farside::device::element::{DataType, Op};

use crate::team::{Case, Member, Setup, on_gpus};

fn step(index: usize, kind: &str, (from, source): (&str, usize), (to, dest): (&str, usize), count: usize) -> String {
    format!(
        "<step s='{index}' type='{kind}' srcbuf='{from}' srcoff='{source}' dstbuf='{to}' dstoff='{dest}' cnt='{count}' \
         depid='-1' deps='-1' hasdep='0'/>\n"
    )
}

fn file(collective: &str, ranks: usize, chunks: usize, in_place: bool, blocks: impl Fn(usize) -> String) -> String {
    let gpu =
        |rank| format!("<gpu id='{rank}' i_chunks='0' o_chunks='0' s_chunks='{}'>\n{}</gpu>\n", 60_000, blocks(rank));
    format!(
        "<algo name='test' proto='Simple' coll='{collective}' ngpus='{ranks}' nchunksperloop='{chunks}' inplace='{}' \
         outofplace='1'>\n{}</algo>\n",
        u8::from(in_place),
        (0..ranks).map(gpu).collect::<String>()
    )
}

/// Round a ring, two chunks at a time. Each of `kinds` handles the share of the rank before the last one's.
fn ring(collective: &str, ranks: usize, skip: usize, kinds: &[&str]) -> String {
    file(collective, ranks, 2 * ranks, true, |rank| {
        let place =
            |is_whole: bool, index: usize| if is_whole { (rank + 3 * ranks - skip - index) % ranks * 2 } else { 0 };
        let step = |(index, kind): (usize, &&str)| {
            let (source, dest) = (place(collective != "allgather", index), place(collective != "reducescatter", index));
            step(index, kind, ("i", source), ("o", dest), 2)
        };
        let (next, last, steps) = ((rank + 1) % ranks, (rank + ranks - 1) % ranks, kinds.iter().enumerate().map(step));
        let own = if collective == "allgather" {
            self::step(kinds.len(), "cpy", ("i", 0), ("o", 2 * rank), 2)
        } else {
            String::new()
        };
        format!("<tb id='0' send='{next}' recv='{last}' chan='0'>\n{}{own}</tb>\n", steps.collect::<String>())
    })
}

fn all_reduce() -> String {
    ring("allreduce", 3, 0, &["s", "rrs", "rrcs", "rcs", "r"])
}

/// Two ranks swap their inputs through the scratch, and a second block reduces once the first has received.
fn swap_and_reduce() -> String {
    file("allreduce", 2, 1, true, |rank| {
        let swap = step(0, "s", ("i", 0), ("s", 7), 1) + &step(1, "r", ("i", 0), ("s", 7), 1);
        let reduce = step(0, "cpy", ("i", 0), ("o", 0), 1).replace("depid='-1' deps='-1'", "depid='0' deps='1'")
            + &step(1, "re", ("s", 7), ("o", 0), 1);
        let peer = 1 - rank;
        format!(
            "<tb id='0' send='{peer}' recv='{peer}' chan='0'>\n{swap}</tb>\n<tb id='1' send='-1' recv='-1' chan='0'>\n{reduce}</tb>\n"
        )
    })
}

fn all_to_all() -> String {
    file("alltoall", 3, 3, false, |rank| {
        let block = |peer| match peer == rank {
            true => format!(
                "<tb id='{peer}' send='-1' recv='-1' chan='0'>{}</tb>",
                step(0, "cpy", ("i", peer), ("o", peer), 1)
            ),
            false => {
                let steps = [0, 1].map(|index| step(index, ["s", "r"][index], ("i", peer), ("o", peer), 1)).concat();
                format!("<tb id='{peer}' send='{peer}' recv='{peer}' chan='0'>{steps}</tb>")
            }
        };
        (0..3).map(block).collect()
    })
}

/// Every rank sends each peer every second chunk on a channel of its own, and then the rest. They fill several launches.
fn all_to_all_in_channels() -> String {
    file("alltoall", 3, 3 * 24, false, |rank| {
        let block = |id: usize| {
            let (peer, channel) = (id / 12, id % 12);
            let steps = |kinds: &[&str]| -> String {
                let chunks =
                    [2 * id, 2 * id + 1].into_iter().flat_map(|chunk| kinds.iter().map(move |kind| (kind, chunk)));
                chunks
                    .enumerate()
                    .map(|(index, (kind, chunk))| step(index, kind, ("i", chunk), ("o", chunk), 1))
                    .collect()
            };
            let (peer, steps) = if peer == rank { (-1, steps(&["cpy"])) } else { (peer as i32, steps(&["s", "r"])) };
            format!("<tb id='{id}' send='{peer}' recv='{peer}' chan='{channel}'>{steps}</tb>")
        };
        (0..36).map(block).collect()
    })
}

fn load(bytes: impl AsRef<[u8]>) -> farside::Result<&'static Program> {
    let file = tempfile::Builder::new().suffix("ring.xml").tempfile().unwrap();
    std::fs::write(&file, bytes).unwrap();
    Program::load(file.path())
}

#[test]
fn programs_give_the_references_results_on_both_executors() {
    let work = |member: &Member| {
        let comm = member.communicator(&Options::default());
        let texts = match member.world.size() {
            2 => vec![swap_and_reduce()],
            _ => vec![
                all_reduce(),
                ring("allgather", 3, 0, &["s", "rcs", "r"]),
                ring("reducescatter", 3, 1, &["s", "rrs", "rrc"]),
                all_to_all(),
            ],
        };
        for program in texts.iter().map(|text| load(text).unwrap()) {
            // The larger count takes several passes through the scratch.
            for (count, op, in_place) in
                [(6, Op::Sum, false), (6, Op::Max, true), (606, Op::Prod, false), (606, Op::Sum, true)]
            {
                let (case, in_place) = (Case::new(program.kind, count), in_place && program.placements[1]);
                let case = Case { datatype: DataType::I32, op, in_place, program: Some(program), skew: [4, 0], ..case };
                member.verify(&comm, &[case, Case::new(Kind::AllReduce, 5)]);
            }
        }
        if member.world.size() == 3 {
            let program = Some(load(all_to_all_in_channels()).unwrap());
            member.verify(&comm, &[Case { program, ..Case::new(Kind::AllToAll, 24) }]);
        }
    };
    let layouts = [&[0, 0][..], &[0, 0, 0], &[0, 1, 0]];
    layouts.iter().for_each(|nodes| Setup::host(nodes).run(work));
    on_gpus(&[], || layouts.iter().for_each(|nodes| Setup { on_gpu: 0b11, ..Setup::host(nodes) }.run(work)));
}

#[test]
fn a_broken_program_is_refused_with_its_line_and_step() {
    let (ring, swap) = (all_reduce(), swap_and_reduce());
    let broken = [
        (ring.replace("type='s'", "type='r'"), "ring.xml:4: step 0 of block 0 of rank 0: deadlock"),
        (swap.replace("depid='0' deps='1'", "depid='-1' deps='-1'"), "step 1 of block 1 of rank 0: it reads chunk 7"),
        (swap.replace("depid='0' deps='1'", "depid='0' deps='0'"), "it races with block"),
        (ring.replacen("type='rrcs'", "type='rcs'", 1), "it leaves chunk 2 of the output wrong"),
        (swap.replace("type='re' srcbuf='s' srcoff='7'", "type='re' srcbuf='i' srcoff='0'"), "a rank's data twice"),
        (ring.replace("dstbuf='o'", "dstbuf='i'"), "which is the caller's"),
        (ring.replacen("cnt='2'", "cnt='1'", 1), "it receives 2 chunks, but 1 are sent"),
        (ring.replacen("srcoff='0'", "srcoff='5'", 1), "ring.xml:4: srcoff is 5: it must be from 0 to 4"),
        (ring.replacen("type='s'", "type='send'", 1), "ring.xml:4: type is \"send\""),
        (ring.replacen("</tb>", "", 1), "ring.xml:10: "),
        (ring.replace("ngpus='3'", "ngpus='4'"), "ring.xml:1: ngpus is 4, and it has 3"),
        (ring.replace("</algo>", ""), "ring.xml:1: <algo> is never closed"),
        (String::new(), "must hold one <algo>"),
        ("<algo>".repeat(1 << 20), "deeper than the limit of 32"),
        (" ".repeat(65 << 20), "larger than the limit of 64 MiB"),
    ];
    for (text, words) in broken {
        let message = load(text).unwrap_err().to_string();
        assert!(message.contains(words), "{message:?} lacks {words:?}");
    }
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let text = all_reduce();
    let utf16: Vec<_> = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let others = [
        format!("\u{feff}<?xml version='1.0'?>\r\n<!-- a ring -->{}", text.replace('\n', "\r\n").replace('\'', "\""))
            .into_bytes(),
        text.replace("send=", "chan = '0' send=").replace(" chan='0'>", "><!-- <step/> -->").into_bytes(),
        text.replace("allreduce", " AllReduce ").replace("ngpus", "nGPUs").into_bytes(),
        utf16,
    ];
    others.iter().for_each(|other| assert!(std::ptr::eq(load(other).unwrap(), load(&text).unwrap())));
}
