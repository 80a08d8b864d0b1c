//! Changes a saved VM's vCPUs, to make a state that only another host would have saved.

use std::fs;
use std::path::Path;

use ciborium::Value;

/// The magic and the version. The checksum follows; see docs/reference/snapshot-format.md.
const HEAD_BYTES: usize = 12;
const CHECKSUM_BYTES: usize = 32;

pub struct Vcpu<'a>(&'a mut Value);

pub fn change_vcpus(folder: &Path, mut change: impl FnMut(&mut Vcpu)) {
    let path = folder.join("manifest");
    let old = fs::read(&path).unwrap();
    let mut manifest = decode(&old[HEAD_BYTES + CHECKSUM_BYTES..]);
    let bytes = field(field(&mut manifest, "memory"), "state").as_bytes_mut().unwrap();
    let mut state = decode(bytes);
    field(&mut state, "vcpus").as_array_mut().unwrap().iter_mut().for_each(|vcpu| change(&mut Vcpu(vcpu)));
    *bytes = encode(&state);
    let body = encode(&manifest);
    fs::remove_file(&path).unwrap();
    fs::write(path, [&old[..HEAD_BYTES], blake3::hash(&body).as_bytes(), &body].concat()).unwrap();
}

impl Vcpu<'_> {
    pub fn has_msr(&mut self, index: u32) -> bool {
        self.msrs().iter().any(|msr| msr.as_array().unwrap()[0] == index.into())
    }

    pub fn set_msr(&mut self, index: u32, value: u64) {
        self.msrs().retain(|msr| msr.as_array().unwrap()[0] != index.into());
        self.msrs().push(Value::Array(vec![index.into(), value.into()]));
    }

    /// Sets a bit of EBX in the first subleaf of a CPUID leaf.
    pub fn show_feature(&mut self, leaf: u32, bit: usize) {
        // Each entry is a `kvm_cpuid_entry2`: the leaf, the subleaf, flags, EAX, EBX and so on.
        let mut entries =
            field(self.0, "cpuid").as_array_mut().unwrap().iter_mut().flat_map(Value::as_bytes_mut);
        let entry = entries.find(|entry| entry.starts_with(&u64::from(leaf).to_le_bytes())).unwrap();
        entry[16 + bit / 8] |= 1 << (bit % 8);
    }

    fn msrs(&mut self) -> &mut Vec<Value> {
        field(field(self.0, "cpu"), "msrs").as_array_mut().unwrap()
    }
}

fn field<'a>(map: &'a mut Value, name: &str) -> &'a mut Value {
    let mut fields = map.as_map_mut().unwrap().iter_mut();
    &mut fields.find(|(key, _)| key.as_text() == Some(name)).unwrap().1
}

fn decode(bytes: &[u8]) -> Value {
    ciborium::from_reader(bytes).unwrap()
}

fn encode(value: &Value) -> Vec<u8> {
    let mut bytes = Vec::new();
    ciborium::into_writer(value, &mut bytes).unwrap();
    bytes
}
