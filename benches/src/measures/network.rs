//! TCP between a guest and a server on its host, by the guest's clock.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};

use anyhow::Result;
use ramet_protocol::net::{GATEWAY_ADDRESS, HOST_ADDRESS};
use ramet_protocol::size::{GIB, MIB, Size};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::steps::{self, SMALL_GUEST};
use super::targets::{FIRECRACKER, LEVEL};
use crate::lab::Lab;
use crate::namespace::Namespace;
use crate::products::product::Product;
use crate::products::product::QemuRam;
use crate::products::vm::{AnyVm, NetBackend};
use crate::race::{Contestant, race};
use crate::report::{Row, Series, Target};
use crate::{host, tcp};

const CONNECTIONS: u64 = 1000;
/// At least 0.8 times the throughput.
const NEAR: Target = Target::RatioAtMost(1.25);
const QEMU: Product = Product::Qemu(QemuRam::Migrated);

struct Guest<'a> {
    vm: AnyVm<'a>,
    namespace: Namespace,
    /// The host, as the guest reaches it.
    host: Ipv4Addr,
}

type ServeFn = fn(TcpListener, u64) -> io::Result<()>;

pub fn nat(lab: &Lab) -> Vec<Row> {
    let mut peers = vec![("QEMU, user networking", QEMU, NetBackend::Nat)];
    if std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default())
        .any(|path| path.join("passt").exists())
    {
        peers.push(("QEMU with passt", QEMU, NetBackend::Passt));
    } else {
        lab.note("The comparison with passt is left out: it is not on PATH.");
    }
    let Some(mut contestants) = contestants(lab, NetBackend::Nat, &peers) else { return Vec::new() };
    let mut rows = throughput(lab, "NAT", &mut contestants, NEAR);

    // The server holds a descriptor for each connection.
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
    let [times] =
        race(lab.runs, &mut contestants[..1], |guest| guest.time(lab, "connect", CONNECTIONS, echo));
    rows.push(Row::times(
        format!("NAT: {CONNECTIONS} connections at once, opened and used"),
        &times,
        1,
        Target::None,
    ));
    rows
}

pub fn tap(lab: &Lab) -> Vec<Row> {
    let contestants = contestants(lab, NetBackend::Tap, &[("Firecracker", FIRECRACKER, NetBackend::Tap)]);
    contestants.map(|mut contestants| throughput(lab, "TAP", &mut contestants, LEVEL)).unwrap_or_default()
}

fn contestants<'a>(
    lab: &'a Lab,
    backend: NetBackend,
    peers: &[(&str, Product, NetBackend)],
) -> Option<Vec<Contestant<Guest<'a>>>> {
    if let Err(error) = Namespace::new() {
        lab.note(format!("The network is left out ({error:#}); run `unshare -rn ramet bench --only net`."));
        return None;
    }
    let all = [("Ramet", Product::Ramet, backend)].into_iter().chain(peers.iter().copied());
    let installed = all.filter(|(_, product, _)| lab.has(*product));
    Some(
        installed
            .map(|(name, product, backend)| Contestant::new(name, Guest::boot(lab, product, backend)))
            .collect(),
    )
}

/// Each direction is judged against the peer that is fastest in it.
fn throughput(lab: &Lab, title: &str, contestants: &mut [Contestant<Guest>], target: Target) -> Vec<Row> {
    let size = Size(if host::is_emulated() { 32 * MIB } else { GIB });
    let rows = [("download", source as ServeFn), ("upload", sink)].map(|(verb, server)| {
        // The first run pays for memory that the guest has not touched yet.
        race(1, contestants, |guest| guest.time(lab, verb, size.0, server));
        let [times] = race(lab.runs, contestants, |guest| guest.time(lab, verb, size.0, server));
        let fastest = Series::least(&times[1..]).map_or(1, |index| index + 1);
        let row = |other| {
            Row::times(
                format!("{title}: {verb} of {size}"),
                &times,
                other,
                if other == fastest { target } else { Target::None },
            )
        };
        (1..times.len().max(2)).map(row).collect::<Vec<_>>()
    });
    rows.into_iter().flatten().collect()
}

impl<'a> Guest<'a> {
    fn boot(lab: &'a Lab, product: Product, backend: NetBackend) -> Result<Self> {
        let namespace = Namespace::new()?;
        let mut vm = product.prepare(lab, SMALL_GUEST, lab.scratch())?;
        match backend {
            NetBackend::Nat => {}
            NetBackend::Passt => namespace.add_default_route()?,
            NetBackend::Tap => namespace.add_tap()?,
        }
        namespace.enter(|| vm.plug(backend).and_then(|()| steps::bring_up(lab, &mut *vm, "0")))?;
        let host = if (product, backend) == (Product::Ramet, NetBackend::Nat) {
            HOST_ADDRESS
        } else {
            GATEWAY_ADDRESS
        };
        Ok(Self { vm, namespace, host })
    }

    fn time(&self, lab: &Lab, verb: &str, amount: u64, server: ServeFn) -> Result<[f64; 1]> {
        let listener = self.namespace.enter(|| Ok(TcpListener::bind((Ipv4Addr::UNSPECIFIED, 0))?))?;
        rustix::net::listen(&listener, CONNECTIONS as i32)?;
        let address = SocketAddr::from((self.host, listener.local_addr()?.port()));
        let order = || steps::timed_work(lab, &*self.vm, &format!("{verb} {amount} {address}"));
        let time = tcp::serve_during(listener, move |listener| server(listener, amount), order)?;
        steps::log_counters(lab, "its", &*self.vm)?;
        Ok([time])
    }
}

fn source(listener: TcpListener, bytes: u64) -> io::Result<()> {
    tcp::send(listener.accept()?.0, bytes)
}

fn sink(listener: TcpListener, bytes: u64) -> io::Result<()> {
    tcp::copy(listener.accept()?.0, io::sink(), bytes)
}

fn echo(listener: TcpListener, count: u64) -> io::Result<()> {
    let streams = listener.incoming().take(count as usize).collect::<io::Result<Vec<_>>>()?;
    streams.into_iter().try_for_each(|mut stream| {
        let mut number = [0; 4];
        stream.read_exact(&mut number).and_then(|()| stream.write_all(&number))
    })
}
