//! Where a machine's GPUs and network cards sit: as sysfs says, or as a file in NCCL's format does.
//!
//! A virtual machine shows one flat bus, so clouds supply such a file with the real one.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::LazyLock;

use crate::settings::{self, Distance};
use crate::xml::Element;
use crate::{Error, Result};

/// Where NVIDIA's daemon for virtual machines leaves its file.
const DEFAULT_FILE: &str = "/var/run/nvidia-topologyd/virtualTopology.xml";
/// The most devices in a file.
const MAX_DEVICES: usize = 4096;

/// Where a device sits among the PCI buses.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    /// Its NUMA node, if that is known.
    pub numa_node: Option<u32>,
    /// Its host bridge, the bridges below that, and its own address. Empty if it is on no PCI bus.
    pub path: Vec<String>,
}

impl Position {
    fn below(&self, address: &str) -> Self {
        Self { path: [&self.path[..], &[address.into()]].concat(), ..*self }
    }

    /// The distance, and then a number that is lower the more bridges the two share.
    pub fn distance(&self, other: &Self) -> (Distance, isize) {
        let shared = self.path.iter().zip(&other.path).take_while(|(ours, theirs)| ours == theirs).count();
        let distance = match shared {
            2.. => Distance::Switch,
            1 => Distance::Processor,
            0 if self.numa_node.is_some() && self.numa_node == other.numa_node => Distance::Processor,
            0 => Distance::Machine,
        };
        (distance, -(shared as isize))
    }

    /// Those of `cards` that are nearest to it.
    pub fn nearest<T>(&self, cards: impl IntoIterator<Item = T>, at: impl Fn(&T) -> Self) -> Vec<T> {
        let cards: Vec<_> = cards.into_iter().map(|card| (self.distance(&at(&card)), card)).collect();
        let least = cards.iter().map(|card| card.0).min();
        cards.into_iter().filter(|card| Some(card.0) == least).map(|card| card.1).collect()
    }
}

/// A device of a file.
#[derive(Debug)]
pub struct Device {
    /// Where it is.
    pub position: Position,
    /// Whether it is a GPU.
    pub is_gpu: bool,
    /// If it is a network card, its name or else its address.
    pub card: Option<String>,
    /// Whether the file gives nothing but its place, which leaves it to the system to say what it is.
    pub is_unknown: bool,
    /// The addresses at the other ends of a GPU's own links, if the file tells of them.
    links: Option<Vec<String>>,
}

impl Device {
    /// Its PCI address.
    pub fn address(&self) -> &str {
        self.position.path.last().map_or("", |address| address)
    }
}

/// The devices that a file describes. For all others, sysfs speaks.
#[derive(Debug, Default)]
pub struct Topology {
    /// In the file's order.
    pub devices: Vec<Device>,
    /// Whether the GPUs' own links are xGMI, and not NVLink.
    has_xgmi: bool,
}

impl Topology {
    /// This machine's, read once.
    pub fn get() -> Result<&'static Self> {
        static OWN: LazyLock<Result<Topology>> = LazyLock::new(|| {
            let given = settings::TOPO_FILE.given()?;
            let file = Path::new(given.as_deref().unwrap_or(DEFAULT_FILE));
            if file.exists() {
                return Topology::read(file);
            }
            // Containers inherit the variable from images that have the file.
            given.inspect(|file| {
                tracing::error!("NCCL_TOPO_FILE is {file:?}, which does not exist: using what the system shows")
            });
            Ok(Topology::default())
        });
        OWN.as_ref().map_err(Error::clone)
    }

    /// That of a file.
    pub fn read(file: &Path) -> Result<Self> {
        let (root, mut topology) = (Element::read(file, "system")?, Self::default());
        for (index, cpu) in root.all("cpu").enumerate() {
            let numa_node = cpu.given::<i64>("numaid")?.and_then(|number| number.try_into().ok());
            let position = Position { numa_node, path: vec![format!("cpu{index}")] };
            topology.add(cpu, &position)?;
            // Those that are on no bus, such as a bond.
            for net in cpu.all("nic").flat_map(|nic| nic.all("net")) {
                let name: String = net.given("name")?.unwrap_or_default();
                let position = position.below(&name);
                topology
                    .push(net, Device { position, is_gpu: false, card: Some(name), is_unknown: false, links: None })?;
            }
        }
        Ok(topology)
    }

    fn add(&mut self, parent: &Element, above: &Position) -> Result<()> {
        for pci in parent.all("pci") {
            let (address, class) = (address_in(pci, "busid")?, pci.given::<String>("class")?.unwrap_or_default());
            let position = above.below(&address);
            let ends = |gpu: &Element| {
                gpu.all("xgmi").chain(gpu.all("nvlink")).map(|link| address_in(link, "target")).collect()
            };
            let gpu = pci.all("gpu").next();
            self.has_xgmi |= gpu.is_some_and(|gpu| gpu.all("xgmi").next().is_some());
            // In Azure's file for NCv4 each GPU's links lead to itself, which says nothing of where they go.
            let links = gpu.map(ends).transpose()?.filter(|ends: &Vec<_>| !ends.contains(&address));
            let name = pci
                .all("nic")
                .flat_map(|nic| nic.all("net"))
                .next()
                .map(|net| net.given("name"))
                .transpose()?
                .flatten();
            // A display controller or an accelerator, and a network controller.
            let is = |classes: &[&str]| classes.iter().any(|prefix| class.to_lowercase().starts_with(prefix));
            let (is_gpu, card) = (gpu.is_some() || is(&["0x03", "0x12"]), name.or(is(&["0x02"]).then_some(address)));
            let is_unknown = class.is_empty() && pci.children.is_empty();
            self.push(pci, Device { position: position.clone(), is_gpu, card, is_unknown, links })?;
            self.add(pci, &position)?;
        }
        Ok(())
    }

    fn push(&mut self, element: &Element, device: Device) -> Result<()> {
        if self.devices.len() == MAX_DEVICES {
            return Err(element.fault(format_args!("the file has more than the limit of {MAX_DEVICES} devices")));
        }
        self.devices.push(device);
        Ok(())
    }

    fn links(&self, address: &str) -> Option<&Vec<String>> {
        self.device(address)?.links.as_ref()
    }

    fn device(&self, address: &str) -> Option<&Device> {
        self.devices.iter().find(|device| device.address() == address)
    }

    /// The position of the device to which `link` in sysfs leads.
    pub fn behind(&self, link: &Path) -> Position {
        let path = link.canonicalize().unwrap_or_default();
        let parts = path.iter().map(|part| part.to_string_lossy().into_owned());
        let path: Vec<_> = parts.skip_while(|part| !part.starts_with("pci")).collect();
        let numa_node = std::fs::read_to_string(link.join("numa_node")).ok().and_then(|text| text.trim().parse().ok());
        let described = path.iter().rev().find(|part| part.contains('.')).and_then(|address| self.device(address));
        described.map_or(Position { numa_node, path }, |device| device.position.clone())
    }

    /// The position of a PCI address.
    pub fn at(&self, address: &str) -> Position {
        let in_sysfs = || self.behind(&Path::new("/sys/bus/pci/devices").join(address));
        self.device(address).map_or_else(in_sysfs, |device| device.position.clone())
    }

    /// Whether their own links join two GPUs, directly or through others or a switch. `None` if the file does not say.
    pub fn joins(&self, a: &str, b: &str) -> Option<bool> {
        let links = |address: &str| self.links(address);
        let (mut reached, mut next) = (BTreeSet::from([a]), Vec::from_iter(links(a)?));
        while let Some(address) = next.pop() {
            next.extend(reached.insert(address).then(|| links(address)).flatten().into_iter().flatten());
        }
        Some(reached.contains(b) || links(b)?.iter().any(|end| reached.contains(&**end)))
    }

    /// The way between two GPUs in words, if the file says.
    pub fn way(&self, a: &str, b: &str) -> Option<String> {
        let ends = |address| self.links(address).into_iter().flatten();
        let shares_switch = ends(a).any(|end| self.links(end).is_none() && ends(b).any(|other| other == end));
        let own = if self.has_xgmi { "xGMI" } else { "NVLink" };
        Some(match self.joins(a, b)? {
            true if shares_switch || ends(a).any(|end| end == b) || ends(b).any(|end| end == a) => own.into(),
            true => format!("{own} through others"),
            false => "PCIe".into(),
        })
    }
}

/// An attribute that is a PCI address, as sysfs spells it.
fn address_in(element: &Element, name: &str) -> Result<String> {
    let text: String = element.get(name)?;
    let numbers: Result<Vec<_>, _> = text.split([':', '.']).map(|number| u32::from_str_radix(number, 16)).collect();
    match numbers.as_deref() {
        Ok([domain, bus, device, function]) => Ok(format!("{domain:04x}:{bus:02x}:{device:02x}.{function:x}")),
        _ => Err(element.fault(format_args!("{name} is {text:?}: it must be a PCI address such as 0000:1a:00.0"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_nic_is_nearer_the_more_bridges_it_shares() {
        let sysfs = tempfile::tempdir().unwrap();
        let at = |path: &str, node: &str| {
            let path = sysfs.path().join(path);
            std::fs::create_dir_all(&path).and_then(|()| std::fs::write(path.join("numa_node"), node)).unwrap();
            Topology::default().behind(&path)
        };
        let gpu = at("pci0000:00/root/switch/a/gpu", "0\n");
        let distances = [
            ("pci0000:00/root/switch/a/nic", "0\n", Distance::Switch),
            ("pci0000:00/root/switch/b/nic", "0\n", Distance::Switch),
            ("pci0000:00/other/nic", "0\n", Distance::Processor),
            ("pci0000:40/root/nic", "0\n", Distance::Processor),
            ("pci0000:80/root/switch/a/nic", "1\n", Distance::Machine),
        ];
        let found = distances.map(|(path, node, _)| gpu.distance(&at(path, node)));
        assert_eq!(found.map(|it| it.0), distances.map(|it| it.2));
        assert!(found.is_sorted_by(|nearer, further| nearer < further), "{found:?}");
        assert_eq!(at("virtual/rxe0", "-1\n").distance(&Position::default()).0, Distance::Machine);
    }
}
