//! Commands, terminals and copies in a guest.

use anyhow::Result;
use ramet_protocol::agent::WindowSize;
use ramet_protocol::api::{
    ClosedSession, CommandList, Empty, RaceResult, RaceVm, SessionList, SignalCommand, StartCommand,
    StartedCommand, USER_HEADER,
};

use crate::client::Client;
use crate::http::request::Request;
use crate::route::{Query, escape, of_vm};
use crate::websocket::{self, Receiver, Sender};

impl Client {
    /// The first message to send is an [`ExecStream`](ramet_protocol::api::ExecStream).
    pub fn open_exec(&self, vm: &str) -> Result<(Receiver, Sender)> {
        websocket::open(self, &of_vm(vm, "/exec"))
    }

    pub fn attach_command(&self, vm: &str, id: &str) -> Result<(Receiver, Sender)> {
        websocket::open(self, &of_vm(vm, &format!("/commands/{}/attach", escape(id))))
    }

    /// Starts a command in the background.
    pub fn start_command(&self, vm: &str, request: &StartCommand) -> Result<StartedCommand> {
        self.post(&of_vm(vm, "/commands"), request)
    }

    pub fn list_commands(&self, vm: &str) -> Result<CommandList> {
        self.get(&of_vm(vm, "/commands"))
    }

    pub fn signal_command(&self, vm: &str, id: &str, signal: i32) -> Result<Empty> {
        self.post(&of_vm(vm, &format!("/commands/{}/signal", escape(id))), &SignalCommand { signal })
    }

    pub fn race(&self, vm: &str, request: &RaceVm) -> Result<RaceResult> {
        self.post(&of_vm(vm, "/race"), request)
    }

    /// Joins the terminal with this name, or opens it.
    pub fn open_terminal(
        &self,
        vm: &str,
        user: Option<&str>,
        name: &str,
        size: Option<WindowSize>,
    ) -> Result<(Receiver, Sender)> {
        let mut query = Query::default().with("sessionId", name);
        if let Some(size) = size {
            query = query.with("rows", size.rows).with("cols", size.cols);
        }
        websocket::open(self, &of_vm(vm, &format!("/pty{}", query.with_each("user", user))))
    }

    pub fn list_terminals(&self, vm: &str, user: Option<&str>) -> Result<SessionList> {
        self.call(as_user(Request::new("GET", &of_vm(vm, "/pty/sessions")), user))
    }

    pub fn close_terminal(&self, vm: &str, user: Option<&str>, name: &str) -> Result<ClosedSession> {
        let route = of_vm(vm, &format!("/pty/sessions/{}", escape(name)));
        self.call(as_user(Request::new("DELETE", &route), user))
    }

    /// Opens a stream on which the guest sends an archive of `path`.
    pub fn open_pack(&self, vm: &str, path: &str) -> Result<(Receiver, Sender)> {
        websocket::open(self, &of_vm(vm, &format!("/pack/{}", escape(path))))
    }

    /// Opens a stream on which the guest takes an archive, and unpacks it at `path`.
    pub fn open_unpack(&self, vm: &str, path: &str) -> Result<(Receiver, Sender)> {
        websocket::open(self, &of_vm(vm, &format!("/unpack/{}", escape(path))))
    }
}

/// Names the Linux user that a request acts as. Without one, that is the VM's user.
fn as_user(request: Request, user: Option<&str>) -> Request {
    match user {
        Some(user) => request.header(USER_HEADER, user),
        None => request,
    }
}
