//! The system calls on a connected socket, none of which blocks.

use std::collections::VecDeque;
use std::io::{IoSlice, IoSliceMut};
use std::net::IpAddr;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::socket::{self, ControlMessage, ControlMessageOwned, MsgFlags, SockaddrStorage};

use super::process::Socket;

/// The most descriptors in one system call.
pub const DESCRIPTORS: usize = 16;

/// Room for that many, aligned for the header that the kernel puts first.
#[repr(align(8))]
struct Control([u8; 32 + 4 * DESCRIPTORS]);

/// Whether `socket`, which is connected, is TCP. Within one host nothing is congested, so there it does without pacing.
pub fn tune(socket: &Socket) -> bool {
    let ip = |address: nix::Result<SockaddrStorage>| {
        let address = address.ok()?;
        address.as_sockaddr_in().map(|v4| IpAddr::V4(v4.ip())).or(address.as_sockaddr_in6().map(|v6| v6.ip().into()))
    };
    let (own, theirs) = (ip(socket::getsockname(socket.raw())), ip(socket::getpeername(socket.raw())));
    if own.is_some() && own == theirs {
        _ = socket::setsockopt(socket, socket::sockopt::TcpCongestion, &"reno".into());
    }
    own.is_some()
}

/// Without `descriptors`, any that come are closed.
pub fn receive(
    socket: RawFd,
    parts: [&mut [u8]; 2],
    descriptors: Option<&mut VecDeque<OwnedFd>>,
) -> nix::Result<usize> {
    let (mut parts, mut control) = (parts.map(IoSliceMut::new), Control([0; _]));
    let control = descriptors.is_some().then_some(&mut control.0[..]);
    let received = socket::recvmsg::<()>(socket, &mut parts, control, MsgFlags::MSG_CMSG_CLOEXEC)?;
    if let Some(descriptors) = descriptors {
        for message in received.cmsgs().map_err(|_| Errno::EMFILE)? {
            let ControlMessageOwned::ScmRights(passed) = message else { continue };
            // SAFETY: the kernel has just opened these for this process.
            descriptors.extend(passed.into_iter().map(|raw| unsafe { OwnedFd::from_raw_fd(raw) }));
        }
    }
    Ok(received.bytes)
}

/// Like [`receive`], for one part and no descriptors. Like [`write`], it bypasses the C library's function, which spends
/// two atomics on being a point of cancellation.
#[inline]
pub fn receive_plain(socket: RawFd, space: &mut [u8]) -> nix::Result<usize> {
    // SAFETY: the call writes no more than `space`, and is given no address to fill.
    let received =
        unsafe { libc::syscall(libc::SYS_recvfrom, socket, space.as_mut_ptr(), space.len(), 0, 0usize, 0usize) };
    Errno::result(received).map(|bytes| bytes as usize)
}

/// Gives the number of bytes that the socket took. The descriptors go with the first.
#[inline]
pub fn write(socket: &Socket, parts: [&[u8]; 2], descriptors: &[RawFd]) -> nix::Result<usize> {
    if let ([], [part, []]) = (descriptors, parts) {
        let (socket, flags) = (socket.raw(), libc::MSG_NOSIGNAL);
        // SAFETY: the call reads no more than `part`, and is given no address.
        let sent = unsafe { libc::syscall(libc::SYS_sendto, socket, part.as_ptr(), part.len(), flags, 0usize, 0) };
        return Errno::result(sent).map(|bytes| bytes as usize);
    }
    let rights = (!descriptors.is_empty()).then_some(ControlMessage::ScmRights(descriptors));
    socket::sendmsg::<()>(socket.raw(), &parts.map(IoSlice::new), rights.as_slice(), MsgFlags::MSG_NOSIGNAL, None)
}

/// Whether the other host has left what was sent unacknowledged for `limit`.
pub fn is_silent(socket: &Socket, limit: Duration) -> bool {
    // SAFETY: the structure is plain numbers, and the call writes no more than its size. It fails on a Unix socket.
    let info = unsafe {
        let (mut info, mut size) = (std::mem::zeroed::<libc::tcp_info>(), size_of::<libc::tcp_info>() as u32);
        libc::getsockopt(socket.raw(), libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut size);
        info
    };
    info.tcpi_retransmits.max(info.tcpi_probes) > 1 && u128::from(info.tcpi_last_ack_recv) > limit.as_millis()
}
