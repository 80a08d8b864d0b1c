//! The routes of the socket, which `ramet_protocol::vmm` describes.

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use ramet_protocol::limits::MAX_VMM_CLIENTS;
use ramet_protocol::vmm::{Exit, FailureCode, ResizeDisk, Snapshot};

use super::client::Client;
use super::config::parse;
use super::http::{Request, Response, read_request};
use super::vm::Vm;
use super::{Launcher, warn};
use crate::{Error, Result};

/// How long a client may be silent in mid-request, or leave a reply unread.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(30);

impl Launcher {
    pub(super) fn accept_clients(self: Arc<Self>) {
        let Some(socket) = &self.home.api else { return };
        let clients = Arc::new(());
        loop {
            match socket.listener.accept() {
                Ok((mut stream, _)) if Arc::strong_count(&clients) > MAX_VMM_CLIENTS => {
                    let busy = Error::wrong_state(format_args!(
                        "this socket serves {MAX_VMM_CLIENTS} clients at once"
                    ));
                    let _ = Response::failure(busy).write(&mut stream);
                }
                Ok((stream, _)) => {
                    let launcher = self.clone();
                    let counted = clients.clone();
                    let serve = move || {
                        launcher.answer(stream);
                        drop(counted);
                    };
                    super::spawn("client", serve).unwrap_or_else(warn);
                }
                // Out of descriptors, for now.
                Err(_) => std::thread::sleep(Duration::from_millis(50)),
            }
        }
    }

    fn answer(&self, mut stream: UnixStream) {
        let _ = stream.set_read_timeout(Some(CLIENT_TIMEOUT));
        let _ = stream.set_write_timeout(Some(CLIENT_TIMEOUT));
        let response = read_request(&mut stream).and_then(|request| self.route(&request, &stream));
        let _ = response.unwrap_or_else(Response::failure).write(&mut stream);
    }

    fn route(&self, Request { method, path, body }: &Request, stream: &UnixStream) -> Result<Response> {
        let client = Client(stream);
        match (method.as_str(), path.as_str()) {
            ("GET", "/vm") => return Ok(Response::json(&self.status())),
            ("GET", "/console") => return Ok(Response::text(self.console.text())),
            ("POST", "/snapshot") => {
                return Ok(Response::json(&self.snapshot(&parse::<Snapshot>(body)?.path, client)?));
            }
            ("POST", "/fork") => return Ok(Response::json(&self.fork(&parse(body)?, client)?)),
            ("POST", "/page-out") => return Ok(Response::json(&self.page_out(client)?)),
            ("POST", "/suspend") => {
                let mut vm = self.vm();
                let saved = self.suspend(&mut vm, client)?;
                self.end_with_reply(&mut vm, &Exit::Suspended, &Response::json(&saved), stream);
            }
            ("POST", "/kill") => self.end_with_reply(
                &mut self.vm_to_kill(),
                &Exit::Killed,
                &Response::json(&serde_json::Map::new()),
                stream,
            ),
            ("POST", "/boot") => self.boot(&parse(body)?)?,
            ("POST", "/restore") => self.restore(&parse(body)?)?,
            ("POST", "/pause") => self.with_vm_for(client, |vm| self.set_paused(vm, true))?,
            ("POST", "/resume") => self.with_vm_for(client, |vm| self.set_paused(vm, false))?,
            ("POST", "/freeze") => self.set_frozen(true, client)?,
            ("POST", "/thaw") => self.set_frozen(false, client)?,
            ("PUT", "/network") => self.change_network(&parse(body)?, client)?,
            ("PUT", "/allowance") => self.allow(parse(body)?, client)?,
            ("PUT", "/disk") => self.grow_disk(parse::<ResizeDisk>(body)?.size)?,
            ("POST", "/sync") => self.with_vm(|vm| vm.settle(&self.home.folder))?,
            _ => {
                return Err(Error::new(
                    FailureCode::NotFound,
                    format_args!("there is no route {method} {path}"),
                ));
            }
        }
        // Skips refreshing the counters, which would add a round trip to the runner to each start.
        Ok(Response::json(&*crate::lock(&self.status)))
    }

    /// The reply comes last, so that its reader can at once start another process on the directory.
    fn end_with_reply(
        &self,
        vm: &mut Option<Vm>,
        exit: &Exit,
        reply: &Response,
        mut stream: &UnixStream,
    ) -> ! {
        self.end(vm, exit);
        let _ = reply.write(&mut stream);
        std::process::exit(0)
    }
}
