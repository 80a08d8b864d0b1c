//! Ending the commands of an owner. What they leave behind needs cgroups, and is tested in a guest.

use ramet_protocol::agent::{Exec, Reply, Request};
use ramet_protocol::limits::MAX_LISTED_OWNERS;

use crate::Agent;

#[test]
fn owners_are_listed_in_pages_and_only_those_that_are_named_are_ended() {
    let agent = Agent::start();
    let owners: Vec<_> = (0..=MAX_LISTED_OWNERS).map(|number| format!("owner {number:03}")).collect();
    let begin =
        |owner: &String| agent.begin(Exec { owner: Some(owner.clone()), ..Exec::argv(["sleep", "60"]) }).0;
    let mut clients: Vec<_> = owners.iter().map(begin).collect();
    let (first, last) = owners.split_at(MAX_LISTED_OWNERS);
    assert_eq!(agent.connect().owners(String::new()).unwrap(), first);
    assert_eq!(agent.connect().owners(first[MAX_LISTED_OWNERS - 1].clone()).unwrap(), last);

    assert_eq!(agent.connect().request(&Request::EndOwned { owners: first.into() }).unwrap(), Reply::Done);
    for client in &mut clients[..MAX_LISTED_OWNERS] {
        assert_eq!(client.finish().unwrap().exit.exit_code, 137);
    }
    assert_eq!(agent.connect().owners(String::new()).unwrap(), last);
    agent.connect().request(&Request::EndOwned { owners: last.into() }).unwrap();
}
