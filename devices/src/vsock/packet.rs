//! The header of a vsock packet (virtio 1.2, 5.10.6).

use crate::virtio::Buffers;

pub const HOST_CID: u64 = 2;
pub const GUEST_CID: u64 = 3;
pub const HEADER_BYTES: usize = 44;
pub const STREAM: u16 = 1;

pub mod op {
    pub const REQUEST: u16 = 1;
    pub const RESPONSE: u16 = 2;
    pub const RST: u16 = 3;
    pub const SHUTDOWN: u16 = 4;
    pub const RW: u16 = 5;
    pub const CREDIT_UPDATE: u16 = 6;
    pub const CREDIT_REQUEST: u16 = 7;
}

/// The flags of a `SHUTDOWN`: what its sender will no longer do.
pub mod shut {
    pub const RECEIVE: u32 = 1;
    pub const SEND: u32 = 2;
    pub const BOTH: u32 = RECEIVE | SEND;
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Header {
    pub src_cid: u64,
    pub dst_cid: u64,
    pub src_port: u32,
    pub dst_port: u32,
    pub len: u32,
    pub kind: u16,
    pub op: u16,
    pub flags: u32,
    pub buf_alloc: u32,
    pub fwd_cnt: u32,
}

impl Header {
    /// Leaves only the payload in `packet`.
    pub fn take(packet: &mut Buffers) -> Option<Self> {
        let header = Self::decode(&packet.take::<HEADER_BYTES>()?)?;
        packet.truncate(header.len as usize);
        (packet.len() == header.len as usize).then_some(header)
    }

    pub fn decode(mut bytes: &[u8]) -> Option<Self> {
        fn field<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
            bytes.split_off(..N)?.try_into().ok()
        }
        let bytes = &mut bytes;
        Some(Self {
            src_cid: u64::from_le_bytes(field(bytes)?),
            dst_cid: u64::from_le_bytes(field(bytes)?),
            src_port: u32::from_le_bytes(field(bytes)?),
            dst_port: u32::from_le_bytes(field(bytes)?),
            len: u32::from_le_bytes(field(bytes)?),
            kind: u16::from_le_bytes(field(bytes)?),
            op: u16::from_le_bytes(field(bytes)?),
            flags: u32::from_le_bytes(field(bytes)?),
            buf_alloc: u32::from_le_bytes(field(bytes)?),
            fwd_cnt: u32::from_le_bytes(field(bytes)?),
        })
    }

    pub fn encode(&self) -> [u8; HEADER_BYTES] {
        let mut bytes = [0; HEADER_BYTES];
        bytes[..8].copy_from_slice(&self.src_cid.to_le_bytes());
        bytes[8..16].copy_from_slice(&self.dst_cid.to_le_bytes());
        bytes[16..20].copy_from_slice(&self.src_port.to_le_bytes());
        bytes[20..24].copy_from_slice(&self.dst_port.to_le_bytes());
        bytes[24..28].copy_from_slice(&self.len.to_le_bytes());
        bytes[28..30].copy_from_slice(&self.kind.to_le_bytes());
        bytes[30..32].copy_from_slice(&self.op.to_le_bytes());
        bytes[32..36].copy_from_slice(&self.flags.to_le_bytes());
        bytes[36..40].copy_from_slice(&self.buf_alloc.to_le_bytes());
        bytes[40..].copy_from_slice(&self.fwd_cnt.to_le_bytes());
        bytes
    }

    /// The `RST` that answers this packet.
    pub fn refusal(&self) -> Self {
        Self {
            src_cid: self.dst_cid,
            dst_cid: self.src_cid,
            src_port: self.dst_port,
            dst_port: self.src_port,
            kind: self.kind,
            op: op::RST,
            ..Self::default()
        }
    }
}
