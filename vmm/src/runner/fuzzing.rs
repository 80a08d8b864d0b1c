//! The fuzz target `vcpu`: a forged saved state, through each check that comes before KVM sees it.

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use kvm_bindings::{KVM_CPUID_FLAG_SIGNIFCANT_INDEX, kvm_cpuid_entry2 as Entry};
use ramet_fuzz_kit::{Input, Target, join, split};
use ramet_protocol::cpu::CpuBaseline::{Host, V2, V3, V4};
use ramet_snapshot::{Folder, cbor};

use super::state::{VcpuState, VmState};
use crate::x86::raw::Raw;
use crate::x86::{baseline, cpuid};

pub const TARGET: Target = Target { name: "vcpu", run, seeds };

/// Leaves that a check reads, or that KVM acts on.
const LEAVES: [u32; 10] =
    [0, 1, 7, 0xa, 0xd, 0x4000_0001, 0x4000_0100, 0x8000_0001, 0x8000_0008, 0x8000_000a];
/// The host is the one on which the first seed was saved.
static OFFERED: LazyLock<Vec<Entry>> =
    LazyLock::new(|| shown(&cbor::decode::<VmState>(&released_states()[0]).unwrap().vcpus[0]));

/// The parts are the state's CBOR, and choices of a baseline and of CPUID entries to add.
fn run(input: &[u8]) -> bool {
    let parts = split(input);
    let Ok(mut state) = cbor::decode::<VmState>(parts[0]) else { return false };
    let mut choices = Input::new(parts.get(1).copied().unwrap_or_default());
    let level = choices.pick(&[Host, V2, V3, V4]);
    while let Some(vcpu) = state.vcpus.first_mut().filter(|_| !choices.is_empty()) {
        let entry = forge(&mut choices);
        vcpu.cpuid.insert(choices.below(vcpu.cpuid.len() + 1), Raw(entry));
    }

    // What is restored is saved again, by the next suspend or fork.
    let saved = cbor::encode(&state).unwrap();
    assert_eq!(cbor::encode(&cbor::decode::<VmState>(&saved).unwrap()).unwrap(), saved);

    let Ok(offered) = baseline::apply(OFFERED.clone(), level, 1 << 18) else { return false };
    state.vcpus.iter().all(|vcpu| {
        let shown = shown(vcpu);
        if cpuid::check(&shown, &offered).is_err() {
            return false;
        }
        let (_, msrs) = vcpu.cpu.checked(level);
        check_cpuid(&shown, &offered);
        check_msrs(&msrs);
        true
    })
}

fn shown(vcpu: &VcpuState) -> Vec<Entry> {
    vcpu.cpuid.iter().map(|entry| entry.0).collect()
}

fn forge(choices: &mut Input) -> Entry {
    let usual = choices.pick(&LEAVES);
    let function = choices.usually(usual.into()) as u32;
    let [index, flags, eax, ebx, ecx, edx] = [(); 6].map(|()| choices.number() as u32);
    Entry { function, index, flags, eax, ebx, ecx, edx, ..Entry::default() }
}

/// The first subleaf of a leaf, as KVM finds it (`cpuid_entry2_find`).
fn find(entries: &[Entry], leaf: u32) -> Entry {
    let answers = |entry: &&Entry| {
        entry.function == leaf && (entry.index == 0 || entry.flags & KVM_CPUID_FLAG_SIGNIFCANT_INDEX == 0)
    };
    entries.iter().find(answers).copied().unwrap_or_default()
}

fn check_cpuid(shown: &[Entry], offered: &[Entry]) {
    let maker = |entries| [find(entries, 0)].map(|entry| (entry.ebx, entry.ecx, entry.edx));
    assert_eq!(maker(shown), maker(offered), "it has another maker");
    assert_eq!(find(shown, 1).ecx & 1 << 5, 0, "it has VMX");
    assert_eq!(find(shown, 0x8000_0001).ecx & 1 << 2, 0, "it has SVM");
    assert_eq!(find(shown, 0xa).eax, 0, "it has performance counters");
    assert_ne!(find(shown, 0x4000_0001).eax.to_le_bytes(), *b"Hv#1", "it has Hyper-V");
    // ERMS is only a hint, and RDSEED works where it is withdrawn.
    let lacking = find(shown, 7).ebx & !find(offered, 7).ebx & !(1 << 9 | 1 << 18);
    assert_eq!(lacking, 0, "it has instructions that the host lacks");
    assert_eq!(find(shown, 0xd).eax & !find(offered, 0xd).eax, 0, "it has registers that the host lacks");
}

fn check_msrs(msrs: &[(u32, u64)]) {
    const TSC_DEADLINE: u32 = 0x6e0;
    for (place, (index, _)) in msrs.iter().enumerate() {
        assert!(
            !matches!(index, 0x345 | 0x480..=0x493 | 0x4000_0000..=0x4000_01ff),
            "it sets MSR {index:#x}"
        );
        assert!(*index != TSC_DEADLINE || place == msrs.len() - 1, "the deadline is set too early");
    }
}

/// Those of the first release's snapshots, which real guests left.
fn released_states() -> Vec<Vec<u8>> {
    let snapshots = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/releases/0.1.0/home/snapshots");
    let mut folders: Vec<_> = fs::read_dir(snapshots).unwrap().map(|entry| entry.unwrap().path()).collect();
    folders.sort();
    let saved = folders.iter().filter_map(|path| Folder::open(path).unwrap().manifest().unwrap().memory);
    saved.map(|saved| saved.state.to_vec()).collect()
}

fn seeds() -> Vec<Vec<u8>> {
    // The choices add an empty leaf 0xa.
    released_states().into_iter().flat_map(|state| [join(&[&state[..], &[0, 3]]), state]).collect()
}

#[test]
fn known_inputs_pass_and_each_seed_is_accepted() {
    assert_eq!(TARGET.replay(), 1.0);
}
