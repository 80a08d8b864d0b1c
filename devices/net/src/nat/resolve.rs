//! The NAT as the guest's DNS server.

use ramet_protocol::net::{HOST_ADDRESS, HOST_NAME};
use rustix::event::epoll::EventFlags;

use super::flows::Flow;
use super::{FlowId, Nat};
use crate::Malformed;
use crate::dns::message::{A, AAAA, Code, Question};
use crate::dns::query::{Asker, Query};
use crate::wire::Packet;

impl Nat {
    /// Returns the reply if it is known at once. Otherwise it comes by [`Nat::advance_query`].
    pub(super) fn resolve(&mut self, message: &[u8], asker: Asker) -> Result<Option<Vec<u8>>, Malformed> {
        let question = Question::parse(message).ok_or(Malformed)?;
        let refusal = match self.policy.may_resolve(&question.name) {
            // musl waits out its timeout after the code "refused".
            Err(reason) => Some((Code::NoSuchName, reason)),
            Ok(()) => self.check_room().err().map(|reason| (Code::ServerFailure, reason)),
        };
        if let Some((code, reason)) = refusal {
            self.refusals.add("dns", question.name.clone(), None, reason, self.now);
            return Ok(Some(question.reply(code, None)));
        }
        if let Some(reply) = self.answer_locally(&question) {
            return Ok(Some(reply));
        }
        if matches!(asker, Asker::Tcp(_)) && !self.may_hold_more() {
            return Ok(Some(question.reply(Code::ServerFailure, None)));
        }
        let id = self.flows.new_id();
        let mut query = Query::new(question, asker, &self.servers, self.now);
        if let Some(reply) = query.advance(id, &self.poller, self.now) {
            return Ok(Some(self.record_reply(&query.question, reply)));
        }
        self.flows.insert(id, None, Flow::Query(query));
        self.settle(id);
        Ok(None)
    }

    fn answer_locally(&mut self, question: &Question) -> Option<Vec<u8>> {
        let address = match (question.name.as_str(), self.hosts.get(&question.name)) {
            (HOST_NAME, _) => HOST_ADDRESS,
            _ if ![A, AAAA].contains(&question.kind) => return None,
            // The host's loopback is not the guest's.
            (name, Some(address)) if address.is_loopback() && !name.starts_with("localhost") => HOST_ADDRESS,
            (_, address) => *address?,
        };
        let address = (question.kind == A).then_some(address);
        address.inspect(|address| self.policy.answers.remember(*address, &question.name));
        Some(question.reply(Code::Success, address))
    }

    /// Remembers what a DNS server's reply says, and returns the reply for the guest.
    fn record_reply(&mut self, question: &Question, reply: Vec<u8>) -> Vec<u8> {
        let (names, addresses) = question.addresses_in(&reply);
        for address in addresses {
            match self.policy.believes(address) {
                Ok(true) => names.iter().for_each(|name| self.policy.answers.remember(address, name)),
                Ok(false) => {}
                // The guest must not learn an address that a deny rule for its name would miss.
                Err(_) => return question.reply(Code::ServerFailure, None),
            }
        }
        reply
    }

    pub(super) fn advance_query(&mut self, id: FlowId) {
        let Some(Flow::Query(query)) = self.flows.get(id) else { return };
        let Some(reply) = query.advance(id, &self.poller, self.now) else { return };
        let Some(Flow::Query(query)) = self.flows.remove(id) else { return };
        let reply = self.record_reply(&query.question, reply);
        match query.asker {
            Asker::Udp(ends) => self.outbox.push(Packet::udp(ends, &reply)),
            Asker::Tcp(id) => {
                self.serve_session(id, Some(reply));
                self.settle(id);
            }
        }
    }

    /// If this is a connection to the DNS server, hands it `reply` and takes its next queries.
    pub(super) fn serve_session(&mut self, id: FlowId, mut reply: Option<Vec<u8>>) {
        while let Some(Flow::Tcp(connection)) = self.flows.get(id)
            && let Some(session) = connection.dns_session()
        {
            reply.take().inspect(|reply| session.answer(reply));
            connection.on_peer(EventFlags::IN | EventFlags::OUT, self.now);
            let Some(session) = connection.dns_session() else { return };
            match session.next_query() {
                Some(query) => match self.resolve(&query, Asker::Tcp(id)) {
                    Ok(known) => reply = known,
                    Err(Malformed) => return self.end(id),
                },
                None if session.is_over() => return connection.on_peer(EventFlags::RDHUP, self.now),
                None => return,
            }
        }
    }
}
