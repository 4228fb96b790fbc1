//! What ranks and the rendezvous say to each other.

use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::handshake::random;
use crate::{Error, Rank, Result};

/// Who a rank is and how to reach it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Card {
    /// Its number in the world.
    pub rank: Rank,
    /// Equal for ranks that reach each other's Unix sockets and have the same host id.
    pub node: u64,
    /// Equal for ranks under one kernel.
    pub machine: u64,
    /// Whether even its node's ranks reach it by TCP.
    pub network_only: bool,
    /// For each kind of network, 0 if it has none, else a number that is equal for ranks that can talk over it.
    pub networks: [u16; 3],
    /// The host id, else the host's name.
    pub host: String,
    /// Its process.
    pub pid: u32,
    /// Random; names its Unix socket.
    pub name: u128,
    /// Where it listens for TCP.
    pub address: SocketAddr,
    /// What higher layers tell every peer.
    pub note: Vec<u8>,
}

impl Card {
    /// The card of a rank on this thread, as yet without an address.
    pub fn new(rank: Rank, host_id: Option<String>, network_only: bool, note: Vec<u8>) -> Result<Self> {
        let host = host_id.unwrap_or_else(|| nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into());
        let boot = std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let network = std::fs::metadata("/proc/thread-self/ns/net").map_or(0, |namespace| namespace.ino());
        let (node, machine) = (digest(&(&host, &boot, network)), digest(&boot));
        let name = u128::from_le_bytes(random()?);
        let (pid, address) = (std::process::id(), ([0; 4], 0).into());
        Ok(Self { rank, node, machine, network_only, networks: [0, 0, 1], host, pid, name, address, note })
    }

    /// Whether the two ranks talk over a Unix socket, and so can map each other's memory.
    pub fn is_near(&self, other: &Self) -> bool {
        self.node == other.node && !self.network_only && !other.network_only
    }
}

impl std::fmt::Display for Card {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "rank {} ({}, pid {})", self.rank, self.host, self.pid)
    }
}

/// The head of a frame. Some have a body behind them.
#[derive(Serialize, Deserialize)]
pub enum Message {
    /// The world has failed. It comes first so that every version reads it alike.
    Failed(Error),
    /// The sender is done with this connection, and has not died.
    Goodbye,
    /// To the rendezvous.
    Register { card: Card, size: usize, timeout: Duration, lasting: bool },
    /// From the rendezvous: the earlier rank to attach to. The first rank stays attached to the rendezvous.
    Welcome { parent: Option<Card> },
    /// To the parent.
    Attach(Card),
    /// From the parent.
    Attached,
    /// Down the tree; the body is the next ranks' cards.
    Table,
    /// The body is for whoever waits on `channel`.
    Mail { channel: u64, with_descriptor: bool },
    /// The body is a request, whose answer goes back as a letter.
    Call { topic: u8 },
    /// Like a call, but nobody awaits an answer.
    Note { topic: u8 },
    /// The body is the transport's.
    Data,
    /// To all: `callee` did not take a call. That is in order only if it has left.
    Refused { caller: Rank, callee: Rank },
    /// The sender's process is about to exit with this status.
    Exiting(u8),
    /// From a launcher to the rendezvous: this rank's process has ended, so no further world can start.
    Ended { rank: Rank, pid: u32 },
    /// The caller has nothing to say, but the link's end is its death.
    Watching,
}

/// The bytes that stand for `value` between ranks.
pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("only types of known length are sent")
}

/// A number that stands for `value`, the same on every rank.
pub fn digest(value: &impl Serialize) -> u64 {
    let digest = Sha256::digest(encode(value));
    u64::from_le_bytes(std::array::from_fn(|index| digest[index]))
}

/// The value at the start of `bytes`, and the rest.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<(T, &[u8])> {
    postcard::take_from_bytes(bytes).map_err(|cause| Error::Usage(format!("a message is malformed ({cause})")))
}
