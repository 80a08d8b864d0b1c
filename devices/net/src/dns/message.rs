//! The little of a DNS message (RFC 1035, 4.1) that the relay reads. The rest passes unchanged.

use std::fmt::Write;
use std::net::Ipv4Addr;

use crate::wire::{array, u16_at};

pub const A: u16 = 1;
const CNAME: u16 = 5;
pub const AAAA: u16 = 28;
const HEADER_BYTES: usize = 12;
const MAX_NAME_BYTES: usize = 255;
/// No real query comes near this.
pub const MAX_QUERY_BYTES: usize = 4094;
const MAX_ALIASES: usize = 16;
const MAX_RECORDS: u16 = 256;
const IS_REPLY: u8 = 0x80;

#[derive(Clone, Copy)]
pub enum Code {
    Success = 0,
    ServerFailure = 2,
    NoSuchName = 3,
    Refused = 5,
}

impl Code {
    pub fn is_in(self, reply: &[u8]) -> bool {
        reply.get(3).is_some_and(|flags| flags & 15 == self as u8)
    }
}

/// A standard query with one question.
pub struct Question {
    pub message: Vec<u8>,
    pub name: String,
    pub kind: u16,
    end: usize,
}

impl Question {
    pub fn parse(message: &[u8]) -> Option<Self> {
        (message.len() <= MAX_QUERY_BYTES && message.get(2)? & 0xf8 == 0 && u16_at(message, 4)? == 1)
            .then_some(())?;
        let (name, at) = read_name(message, HEADER_BYTES)?;
        let kind = u16_at(message, at)?;
        let _class = u16_at(message, at + 2)?;
        Some(Self { message: message.to_vec(), name, kind, end: at + 4 })
    }

    /// The NAT's own answer.
    pub fn reply(&self, code: Code, address: Option<Ipv4Addr>) -> Vec<u8> {
        const RECURSION_AVAILABLE: u8 = 0x80;
        let mut reply = self.message[..self.end].to_vec();
        (reply[2], reply[3]) = (IS_REPLY | reply[2] & 1, RECURSION_AVAILABLE | code as u8);
        reply[6..HEADER_BYTES].fill(0);
        if let Some(address) = address {
            reply[7] = 1;
            // The question's name, type A, class IN, a TTL of a minute, and four bytes.
            reply.extend([0xc0, HEADER_BYTES as u8, 0, 1, 0, 1, 0, 0, 0, 60, 0, 4]);
            reply.extend(address.octets());
        }
        reply
    }

    pub fn is_answered_by(&self, reply: &[u8]) -> bool {
        let asked = &self.message[HEADER_BYTES..self.end];
        reply.len() >= HEADER_BYTES
            && reply[..2] == self.message[..2]
            && reply[2] & IS_REPLY != 0
            // A server that cannot read a query may answer with a header alone.
            && (reply[4..8] == [0; 4]
                || reply.get(HEADER_BYTES..self.end).is_some_and(|echo| echo.eq_ignore_ascii_case(asked)))
    }

    /// The name with the aliases that it leads through, and the addresses at the end of those.
    pub fn addresses_in(&self, reply: &[u8]) -> (Vec<String>, Vec<Ipv4Addr>) {
        let mut at = self.end;
        let next_record = |_| {
            let (owner, fixed) = read_name(reply, at)?;
            let data = fixed + 10;
            at = data + usize::from(u16_at(reply, fixed + 8)?);
            Some((owner, u16_at(reply, fixed)?, data))
        };
        let records: Vec<_> =
            (0..u16_at(reply, 6).unwrap_or(0).min(MAX_RECORDS)).map_while(next_record).collect();
        let data_of = |name: &str, kind: u16| -> Vec<usize> {
            records
                .iter()
                .filter(|record| record.0 == name && record.1 == kind)
                .map(|record| record.2)
                .collect()
        };
        let alias = |name: &String| Some(read_name(reply, *data_of(name, CNAME).first()?)?.0);
        let names: Vec<_> = std::iter::successors(Some(self.name.clone()), alias).take(MAX_ALIASES).collect();
        let places = names.iter().flat_map(|name| data_of(name, A));
        let addresses = places.filter_map(|at| array::<4>(reply, at)).map(Ipv4Addr::from).collect();
        (names, addresses)
    }
}

/// A name in lower case, and where the next field starts. Odd bytes are escaped, so that a dot
/// inside a label cannot pass for the end of one.
fn read_name(message: &[u8], mut at: usize) -> Option<(String, usize)> {
    let mut name = String::new();
    let mut end = None;
    let mut wire_bytes = 0;
    // A pointer counts too, which ends a loop of them.
    while wire_bytes < 2 * MAX_NAME_BYTES {
        match usize::from(*message.get(at)?) {
            0 => return (name.len() <= MAX_NAME_BYTES).then(|| (name, end.unwrap_or(at + 1))),
            length @ 1..64 => {
                name.extend((!name.is_empty()).then_some('.'));
                for byte in message.get(at + 1..at + 1 + length)? {
                    match byte {
                        b'!'..=b'~' if !b".\\".contains(byte) => name.push(byte.to_ascii_lowercase().into()),
                        _ => write!(name, "\\{byte:03}").ok()?,
                    }
                }
                at += 1 + length;
                wire_bytes += 1 + length;
            }
            0xc0.. => {
                end.get_or_insert(at + 2);
                let target = usize::from(u16_at(message, at)? & 0x3fff);
                at = (HEADER_BYTES..at).contains(&target).then_some(target)?;
                wire_bytes += 2;
            }
            _ => return None,
        }
    }
    None
}

/// A message as it goes over TCP.
pub fn with_length(message: &[u8]) -> Vec<u8> {
    [&(message.len() as u16).to_be_bytes(), message].concat()
}

/// The first message of a TCP stream, once it is whole.
pub fn first_in_stream(stream: &[u8]) -> Option<&[u8]> {
    stream.get(2..2 + usize::from(u16_at(stream, 0)?))
}
