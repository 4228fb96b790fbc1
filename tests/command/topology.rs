//! Described machines give each GPU its links, its network card and its plans.

use tempfile::NamedTempFile;

use super::*;

/// Eight GPUs on two processors, `each` to a switch with one card, or all on one bus if that is 0. `links` gives a GPU's.
fn machine(each: usize, links: fn(usize) -> Vec<usize>) -> String {
    let address = |gpu: usize| format!("FFFF:A{gpu}:00.0");
    let gpu = |gpu: usize| {
        let links: String =
            links(gpu).iter().map(|&to| format!("<xgmi target='{}' count='1'/>", address(to))).collect();
        format!("<pci busid='{}' class='0x120000'><gpu dev='{gpu}'>{links}</gpu></pci>\n", address(gpu))
    };
    let card = |index: usize| format!("<pci busid='0000:b{index}:00.0'><nic><net name='ib{index}'/></nic></pci>\n");
    let switch = |index: usize| {
        let devices = (index * each..(index + 1) * each).map(gpu).collect::<String>() + &card(index);
        format!("<pci busid='ffff:ff:0{index}.0' class='0x060400'>\n{devices}</pci>\n")
    };
    let cpu = |node: usize| match each {
        0 => (4 * node..4 * node + 4).map(|index| gpu(index) + &card(index)).collect::<String>(),
        _ => (4 / each * node..4 / each * (node + 1)).map(switch).collect(),
    };
    format!("<system version='2'>\n<cpu numaid='0'>\n{}</cpu>\n<cpu numaid='1'>\n{}</cpu>\n</system>\n", cpu(0), cpu(1))
}

fn mesh(gpu: usize) -> Vec<usize> {
    (0..8).filter(|&other| other != gpu).collect()
}

fn saved(text: &str) -> NamedTempFile {
    let file = tempfile::Builder::new().suffix("topo.xml").tempfile().unwrap();
    std::fs::write(&file, text).unwrap();
    file
}

fn info(text: &str) -> String {
    tree::succeed(farside("info").env("NCCL_TOPO_FILE", saved(text).path()))
}

#[test]
fn info_draws_a_described_machine_with_each_gpus_links_and_nearest_card() {
    let ring_of_pairs = |gpu: usize| vec![gpu ^ 1, (gpu + 2) % 8];
    let machines = [
        (machine(1, mesh), "│  ├─ NIC ib5\n│  └─ GPU 5 at ffff:a5:00.0; xGMI to 0, 1, 2, 3, 4, 6, 7; nearest ib5\n"),
        (
            machine(2, ring_of_pairs),
            "GPU 5 at ffff:a5:00.0; xGMI to 3, 4, 7; xGMI through others to 0, 1, 2, 6; nearest ib2\n",
        ),
        (machine(2, |gpu| vec![gpu ^ 1]), "GPU 5 at ffff:a5:00.0; PCIe to 0, 1, 2, 3, 6, 7; xGMI to 4; nearest ib2\n"),
        (machine(4, |_| vec![]), "GPU 5 at ffff:a5:00.0; PCIe to 0, 1, 2, 3, 4, 6, 7; nearest ib1\n"),
        (machine(0, mesh), "├─ GPU 5 at ffff:a5:00.0; xGMI to 0, 1, 2, 3, 4, 6, 7; nearest ib4, ib5, ib6, ib7\n"),
    ];
    for (text, line) in machines {
        let drawn = info(&text);
        assert!(drawn.split_once("NUMA node 1\n").unwrap().1.contains(line), "{line} is not in {drawn}");
    }
}

#[test]
fn a_file_that_says_little_is_drawn_as_far_as_it_goes() {
    let gpu = |bus: u8, to: u8| format!("<pci busid='0:{bus}:0.0'><gpu><nvlink target='0:{to}:0.0'/></gpu></pci>");
    let rest = "<pci busid='0:7:0.0'/><nic><net name='bond0'/></nic>";
    // Two on a switch, and one whose links lead to itself.
    let drawn = info(&format!("<system><cpu numaid='0'>{}{}{}{rest}</cpu></system>", gpu(1, 9), gpu(2, 9), gpu(3, 3)));
    let lines = "├─ GPU 1 at 0000:02:00.0; NVLink to 0; unknown links to 2; nearest bond0\n\
                 ├─ GPU 2 at 0000:03:00.0; unknown links to 0, 1; nearest bond0\n\
                 ├─ device at 0000:07:00.0\n\
                 └─ NIC bond0\n";
    assert!(drawn.contains(lines), "{drawn}");
}

#[test]
fn a_topology_file_reads_the_same_however_it_was_saved_and_a_broken_one_names_its_line() {
    let (text, drawing) = (machine(2, mesh), |text: &str| info(text).split("\nSettings").next().unwrap().to_owned());
    assert_eq!(drawing(&format!("\u{feff}<!-- ours -->\r\n{}", text.replace('\n', "\r\n"))), drawing(&text));
    let broken = saved(&text.replace("0000:b0:00.0", "a0"));
    assert_fails(farside("info").env("NCCL_TOPO_FILE", broken.path()), 1, &["topo.xml:6: busid is \"a0\""]);
    assert_fails(farside("bench all-reduce --sizes 8").env("NCCL_TOPO_FILE", broken.path()), 1, &["topo.xml:6: "]);
    assert!(
        tree::succeed(farside("info").env("NCCL_TOPO_FILE", "nowhere.xml")).contains("xml\", which does not exist")
    );
}

#[test]
fn a_described_machines_links_choose_the_plans() {
    // The stand-in GPUs are NVIDIA's, so their own links count as NVLink.
    let machines = [
        (machine(2, mesh), "plans for Nvlink"),
        (machine(2, |gpu| vec![gpu ^ 1, (gpu + 2) % 8]), "plans for Nvlink"),
        (machine(2, |gpu| vec![gpu ^ 1]), "plans for Pcie"),
        (machine(4, |_| vec![]), "plans for Pcie"),
        (machine(0, mesh), "plans for Nvlink"),
    ];
    for (text, fabric) in machines {
        let (file, mut bench) = (saved(&text), farside("bench all-reduce -n 3 --sizes 8 --modes plain --repeats 1"));
        bench
            .envs(rig::environment())
            .env("RIG_MULTIPROCESSORS", "2")
            .env("NCCL_TOPO_FILE", file.path())
            .env("NCCL_DEBUG", "INFO")
            .env("NCCL_DEBUG_SUBSYS", "ALL");
        let output = bench.output().unwrap();
        let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(output.status.success() && said.contains(fabric), "{said}");
    }
}
