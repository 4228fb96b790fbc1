//! Draws a node's GPUs and network cards under their NUMA nodes and PCI switches.

use std::collections::BTreeMap;

use farside::Result;
use farside::gpu::{Link, Runtime};
use farside::topology::{Position, Topology};

/// A bridge with what hangs on it, or a device.
#[derive(Default)]
struct Branch {
    label: Option<String>,
    below: BTreeMap<String, Branch>,
}

impl Branch {
    fn draw(&self, indent: &str, text: &mut String) {
        for (index, (mut name, mut branch)) in self.below.iter().enumerate() {
            // A bridge to one thing alone says nothing.
            while let (None, 1, Some(only)) = (&branch.label, branch.below.len(), branch.below.first_key_value()) {
                (name, branch) = only;
            }
            let (joint, rail) = if index + 1 == self.below.len() { ("└─", "  ") } else { ("├─", "│ ") };
            let bridge = || if name.contains('.') { format!("switch {name}") } else { "host bridge".into() };
            *text += &format!("{indent}{joint} {}\n", branch.label.clone().unwrap_or_else(bridge));
            branch.draw(&format!("{indent}{rail} "), text);
        }
    }
}

/// The drawing. It has the devices that are there, or without a GPU those of `NCCL_TOPO_FILE` if that has any.
pub fn draw(runtime: Option<&Runtime>) -> Result<String> {
    let topology = Topology::get()?;
    let described = || topology.devices.iter().filter(|_| runtime.is_none());
    let infos: Vec<_> = runtime.iter().flat_map(|runtime| runtime.infos()).collect();
    let listed = described().filter(|device| device.is_gpu).map(|device| device.address());
    let gpus: Vec<_> = infos.iter().map(|info| &*info.bus_id).chain(listed).collect();
    let link = |a: usize, b: usize| match runtime.map(|runtime| runtime.link(infos[a].id, infos[b].id)) {
        Some(Link::Xgmi) => "xGMI".into(),
        Some(Link::Nvlink) => "NVLink".into(),
        Some(Link::Pcie) => "PCIe".into(),
        Some(_) => "host memory".into(),
        None => topology.way(gpus[a], gpus[b]).unwrap_or_else(|| "unknown links".into()),
    };

    let mut cards: BTreeMap<Position, String> =
        described().filter_map(|device| Some((device.position.clone(), device.card.clone()?))).collect();
    // A card that has verbs goes by that name.
    let entries =
        ["net", "infiniband"].iter().flat_map(|class| std::fs::read_dir(format!("/sys/class/{class}"))).flatten();
    let entries = entries.filter(|_| described().next().is_none());
    let found = entries.flatten().map(|entry| (topology.behind(&entry.path().join("device")), entry.file_name()));
    cards.extend(
        found.filter(|(position, _)| !position.path.is_empty()).map(|(at, name)| (at, name.display().to_string())),
    );

    let mut nodes = BTreeMap::<_, Branch>::new();
    let mut add = |position: &Position, label: String| {
        let path = position.path.iter().chain(position.path.is_empty().then_some(&label));
        let node = nodes.entry(position.numa_node).or_default();
        path.fold(node, |branch, name| branch.below.entry(name.clone()).or_default()).label = Some(label.clone());
    };
    cards.iter().for_each(|(position, name)| add(position, format!("NIC {name}")));
    for device in described().filter(|device| device.is_unknown) {
        add(&device.position, format!("device at {}", device.address()));
    }
    for (index, address) in gpus.iter().enumerate() {
        let (position, mut peers) = (topology.at(address), BTreeMap::<_, Vec<_>>::new());
        for other in (0..gpus.len()).filter(|&other| other != index) {
            peers.entry(link(index, other)).or_default().push(other.to_string());
        }
        let nearest: Vec<_> =
            position.nearest(&cards, |card| card.0.clone()).into_iter().map(|card| &**card.1).collect();
        let links = peers.iter().map(|(link, peers)| format!("; {link} to {}", peers.join(", ")));
        let nearest = (!nearest.is_empty()).then(|| format!("; nearest {}", nearest.join(", ")));
        add(&position, format!("GPU {index} at {address}{}", links.chain(nearest).collect::<String>()));
    }
    let mut text = String::new();
    for (number, node) in nodes {
        text += &number.map_or("No NUMA node\n".into(), |number| format!("NUMA node {number}\n"));
        let has_one_bridge = node.below.len() == 1 && node.below.values().all(|bridge| bridge.label.is_none());
        node.below.values().next().filter(|_| has_one_bridge).unwrap_or(&node).draw("", &mut text);
    }
    Ok(text)
}
