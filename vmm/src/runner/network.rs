//! The host's side of the network device.

use std::os::unix::net::UnixDatagram;

use ramet_devices::net::Net;
use ramet_net::{Link, Nat, Tap};
use ramet_protocol::net::Refusal;
use ramet_snapshot::Context;

use crate::Result;
use crate::channel::Descriptors;
use crate::orders::Wiring;

/// Takes one descriptor: the TAP device, or else the socket for the NAT's refusals.
pub fn device(wiring: &Wiring, descriptors: &mut Descriptors) -> Result<Net> {
    let link: Box<dyn Link> = match &wiring.nat {
        Some(config) => {
            let log: UnixDatagram = descriptors.take()?;
            // A launcher that is too busy to read loses a line of its log, and holds up no packet.
            let report =
                move |refusal: Refusal| drop(serde_json::to_vec(&refusal).map(|line| log.send(&line)));
            Box::new(Nat::new(config.clone(), Box::new(report)).doing("start the NAT")?)
        }
        None => Box::new(Tap::new(descriptors.take()?)),
    };
    Ok(Net::new(link)?)
}
