//! As much of DNS (RFC 1035) as a stub resolver needs: one question, and at most one answer.

use std::net::{IpAddr, Ipv4Addr};

const HEADER_BYTES: usize = 12;
const MAX_NAME_BYTES: usize = 253;
const CLASS_INTERNET: u16 = 1;
/// In the header's third byte: the bit of a response, and the kind of query.
const RESPONSE: u8 = 0x80;
const OPCODE: u8 = 0x78;
const RECURSION_DESIRED: u8 = 1;
const RECURSION_AVAILABLE: u8 = 0x80;
/// Stands for the question's name.
const NAME_POINTER: [u8; 2] = [0xc0, HEADER_BYTES as u8];
/// Short, so that a program soon notices that it has lost a grant.
const TTL_SECONDS: u32 = 5;

pub(super) const A: u16 = 1;
pub(super) const PTR: u16 = 12;
pub(super) const AAAA: u16 = 28;

pub(super) struct Query {
    /// The header and the question, which the response repeats.
    start: Vec<u8>,
    /// In lower case and without a final dot. `None` if no host can have it.
    pub(super) name: Option<String>,
    pub(super) kind: u16,
}

#[derive(Clone, Copy)]
pub(super) enum Answer<'a> {
    Address(IpAddr),
    Name(&'a str),
    /// The name has no record of that kind.
    NoData,
    NoSuchName,
    Failure,
}

impl Query {
    pub(super) fn parse(packet: &[u8]) -> Option<Self> {
        let (header, mut rest) = packet.split_first_chunk::<HEADER_BYTES>()?;
        if header[2] & (RESPONSE | OPCODE) != 0 || header[4..6] != [0, 1] {
            return None;
        }
        let mut labels = Vec::new();
        while let (&length @ 1..64, after) = rest.split_first()? {
            let label;
            (label, rest) = after.split_at_checked(length.into())?;
            labels.push(label);
        }
        let [0, kind @ .., high, low] = *rest.first_chunk::<5>()? else { return None };
        let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_".contains(byte);
        let name = labels.join(&b'.').to_ascii_lowercase();
        let is_host = u16::from_be_bytes([high, low]) == CLASS_INTERNET
            && (1..=MAX_NAME_BYTES).contains(&name.len())
            && labels.iter().all(|label| label.iter().all(is_plain));
        Some(Self {
            start: packet[..packet.len() - rest.len() + 5].into(),
            name: String::from_utf8(name).ok().filter(|_| is_host),
            kind: u16::from_be_bytes(kind),
        })
    }

    /// The address that a reverse lookup asks about.
    pub(super) fn reversed_address(&self) -> Option<Ipv4Addr> {
        let reversed: Ipv4Addr = self.name.as_ref()?.strip_suffix(".in-addr.arpa")?.parse().ok()?;
        Some(Ipv4Addr::from_bits(reversed.to_bits().swap_bytes()))
    }

    pub(super) fn response(self, answer: Answer) -> Vec<u8> {
        let (code, data) = match (answer, self.kind) {
            (Answer::Address(IpAddr::V4(address)), A) => (0, Some(address.octets().into())),
            (Answer::Address(IpAddr::V6(address)), AAAA) => (0, Some(address.octets().into())),
            (Answer::Name(name), PTR) => (0, Some(encode_name(name))),
            (Answer::Failure, _) => (2, None),
            (Answer::NoSuchName, _) => (3, None),
            _ => (0, None),
        };
        let mut packet = self.start;
        packet[2] = RESPONSE | packet[2] & RECURSION_DESIRED;
        packet[3] = RECURSION_AVAILABLE | code;
        packet[6..HEADER_BYTES].copy_from_slice(&[0, data.is_some().into(), 0, 0, 0, 0]);
        if let Some(data) = data {
            packet.extend(NAME_POINTER);
            packet.extend([self.kind, CLASS_INTERNET].map(u16::to_be_bytes).as_flattened());
            packet.extend(TTL_SECONDS.to_be_bytes());
            packet.extend((data.len() as u16).to_be_bytes());
            packet.extend(data);
        }
        packet
    }
}

fn encode_name(name: &str) -> Vec<u8> {
    let labels = name.split('.').chain([""]);
    labels.flat_map(|label| [label.len() as u8].into_iter().chain(label.bytes())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn query(name: &[u8], kind: u8) -> Vec<u8> {
        [b"ID\x01\x20\0\x01\0\0\0\0\0\x01", name, &[0, 0, kind, 0, 1]].concat()
    }

    #[test]
    fn a_response_repeats_the_question_as_it_was_spelt_and_drops_what_follows() {
        let edns = b"\0\0\x29\x04\xd0\0\0\0\0\0\0";
        let parsed = Query::parse(&[&query(b"\x01A\x04tEst", 1)[..], edns].concat()).unwrap();
        assert_eq!(parsed.name.as_deref(), Some("a.test"));
        let expected = b"ID\x81\x80\0\x01\0\x01\0\0\0\0\x01A\x04tEst\0\0\x01\0\x01\
                         \xc0\x0c\0\x01\0\x01\0\0\0\x05\0\x04\x01\x02\x03\x04";
        assert_eq!(parsed.response(Answer::Address([1, 2, 3, 4].into())), expected);
    }

    #[test]
    fn odd_labels_name_no_host_and_broken_packets_are_no_queries() {
        let long = [&[63][..], &[b'a'; 63]].concat().repeat(4);
        for name in [&b""[..], b"\x03a.b", b"\x03a:1", b"\x01\xff", &long] {
            assert_eq!(Query::parse(&query(name, 1)).unwrap().name, None);
        }
        let whole = query(b"\x01a", 1);
        assert!((0..whole.len()).all(|length| Query::parse(&whole[..length]).is_none()));
        assert!(Query::parse(&query(b"\xc0\x0c", 1)).is_none());
        assert!(Query::parse(&Query::parse(&whole).unwrap().response(Answer::NoData)).is_none());
    }
}
