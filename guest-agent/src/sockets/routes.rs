//! Gives the guest addresses of its own, and routes every other address to the loopback interface.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use libc::{AF_INET, AF_INET6, IFA_LOCAL, RTA_OIF, RTM_NEWADDR, RTM_NEWROUTE, RTM_SETLINK};
use rustix::io::Errno;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

/// With only 127.0.0.1 and ::1, `AI_ADDRCONFIG` would make lookups fail.
const OWN_IPV4: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
const OWN_IPV6: Ipv6Addr = Ipv6Addr::new(0x2001, 2, 0, 0, 0, 0, 0, 1);
const LOOPBACK_INDEX: [u8; 4] = 1u32.to_ne_bytes();
const IFLA_GSO_IPV4_MAX_SIZE: u16 = 63;
/// TCP's work goes by the packet, so bulk data is cheaper in few large ones.
const PACKET_BYTES: u32 = 260 << 10;
const HEADER_BYTES: usize = size_of::<libc::nlmsghdr>();

pub(super) fn is_own(address: IpAddr) -> bool {
    address == OWN_IPV4 || address == OWN_IPV6
}

pub(super) fn add() -> io::Result<()> {
    let messages = [
        address(AF_INET, &OWN_IPV4.octets()),
        address(AF_INET6, &OWN_IPV6.octets()),
        default_route(AF_INET, libc::RT_SCOPE_LINK, libc::RTN_UNICAST),
        // IPv6 turns any other kind of route through this interface into a refusal.
        default_route(AF_INET6, libc::RT_SCOPE_HOST, libc::RTN_LOCAL),
        large_packets(),
    ];
    let (family, kind) = (AddressFamily::NETLINK, SocketType::RAW);
    let socket = rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?;
    rustix::net::send(&socket, &messages.concat(), SendFlags::empty())?;
    // The kernel has handled them by now, and answers only those that failed.
    let mut failure = [0; HEADER_BYTES + 4];
    match rustix::net::recv(&socket, &mut failure, RecvFlags::DONTWAIT) {
        Err(Errno::AGAIN) => Ok(()),
        Err(error) => Err(error.into()),
        Ok(_) => {
            let [.., a, b, c, d] = failure;
            Err(io::Error::from_raw_os_error(-i32::from_ne_bytes([a, b, c, d])))
        }
    }
}

/// An `ifaddrmsg`.
fn address(family: i32, octets: &[u8]) -> Vec<u8> {
    let prefix_length = octets.len() as u8 * 8;
    let fields = [family as u8, prefix_length, libc::IFA_F_NODAD as u8, libc::RT_SCOPE_UNIVERSE];
    message(RTM_NEWADDR, &[fields, LOOPBACK_INDEX].concat(), IFA_LOCAL, octets)
}

/// An `rtmsg`.
fn default_route(family: i32, scope: u8, kind: u8) -> Vec<u8> {
    let fields = [libc::RT_TABLE_MAIN, libc::RTPROT_STATIC, scope, kind];
    let body = [[family as u8, 0, 0, 0], fields, [0; 4]].concat();
    message(RTM_NEWROUTE, &body, RTA_OIF, &LOOPBACK_INDEX)
}

/// An `ifinfomsg`.
fn large_packets() -> Vec<u8> {
    let body = [[0; 4], LOOPBACK_INDEX, [0; 4], [0; 4]].concat();
    message(RTM_SETLINK, &body, IFLA_GSO_IPV4_MAX_SIZE, &PACKET_BYTES.to_ne_bytes())
}

/// A request with one attribute. All lengths here are multiples of four, so nothing needs padding.
fn message(kind: u16, body: &[u8], attribute: u16, value: &[u8]) -> Vec<u8> {
    let flags = (libc::NLM_F_REQUEST | libc::NLM_F_CREATE | libc::NLM_F_REPLACE) as u16;
    let attribute = [4 + value.len() as u16, attribute].map(u16::to_ne_bytes).concat();
    let length = (HEADER_BYTES + body.len() + attribute.len() + value.len()) as u32;
    let header = [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8]];
    [&header.concat(), body, &attribute, value].concat()
}
