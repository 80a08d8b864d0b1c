//! KVM's structures as saved bytes.

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use serde_bytes::ByteBuf;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// A structure of KVM's stable ABI. Unlike the serde form of kvm-bindings, a wrong length is an error.
pub struct Raw<T>(pub T);

impl<T: IntoBytes + Immutable> Serialize for Raw<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.0.as_bytes())
    }
}

impl<'de, T: FromBytes> Deserialize<'de> for Raw<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = ByteBuf::deserialize(deserializer)?;
        let wrong = |_| {
            de::Error::custom(format_args!(
                "a KVM structure has {} bytes, not {}",
                bytes.len(),
                size_of::<T>()
            ))
        };
        T::read_from_bytes(&bytes).map(Raw).map_err(wrong)
    }
}

#[cfg(test)]
mod tests {
    use kvm_bindings::{kvm_mp_state, kvm_regs};
    use ramet_snapshot::cbor;

    use super::Raw;

    #[test]
    fn a_structure_of_another_length_is_refused() {
        let bytes = cbor::encode(&Raw(kvm_mp_state { mp_state: 3 })).unwrap();
        assert_eq!(cbor::decode::<Raw<kvm_mp_state>>(&bytes).unwrap().0.mp_state, 3);
        assert!(cbor::decode::<Raw<kvm_regs>>(&bytes).is_err());
    }
}
