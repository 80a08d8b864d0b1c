use super::*;

const GET: &str = ">GET / HTTP/1.1\r\nHost: a\r\n\r\n";
const OK: &str = "<HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok";
const CHUNKED: &str = "<HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n";

/// Each turn starts with `>` if it is the client's. The result must not depend on how TCP splits them.
#[track_caller]
fn awaits(turns: &[&str]) -> bool {
    let [whole, bytewise] = [usize::MAX, 1].map(|size| {
        let mut exchange = Exchange::default();
        for turn in turns {
            let send = if turn.starts_with('>') { Exchange::client_sent } else { Exchange::server_sent };
            turn.as_bytes()[1..].chunks(size).for_each(|piece| send(&mut exchange, piece));
        }
        exchange.may_await_answer()
    });
    assert_eq!(whole, bytewise, "{turns:?}");
    whole
}

#[test]
fn an_http_request_waits_until_its_answer_is_whole() {
    let post = ">POST / HTTP/1.1\r\nContent-Length: 19\r\n\r\nGET / HTTP/1.1\r\n\r\n\n";
    let long = format!(">GET /{} HTTP/1.1\r\nCookie: {}\r\n\r\n", "a".repeat(999), "b".repeat(999));
    for turns in [
        &[GET, OK][..],
        &[&long, OK],
        &[GET, GET, OK, OK],
        &[GET, OK, post, "<HTTP/1.1 100 Continue\r\n\r\n", OK],
        &[GET, "<HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\nab", "<cd"],
        &[GET, CHUNKED, "<7;a=b\r\n\r\n0\r\n\r\n\r\n", "<0\r\nContent-Length: 5\r\n", "<\r\n"],
        &[GET, "<HTTP/1.1 304 Not Modified\r\nContent-Length: 9\r\n\r\n"],
        &[">HEAD / HTTP/1.1\r\n\r\n", CHUNKED],
    ] {
        assert!(awaits(&turns[..turns.len() - 1]) && !awaits(turns), "{turns:?}");
    }
}

#[test]
fn a_client_waits_for_as_long_as_the_end_of_its_answer_cannot_be_seen() {
    for turns in [
        &[GET, "<HTTP/1.0 200 OK\r\n\r\ndata: 1\n\n"][..],
        &[GET, "<HTTP/1.1 101 Switching Protocols\r\n\r\n"],
        &[">CONNECT a:443 HTTP/1.1\r\n\r\n", OK],
        &[">\x16\x03\x01hello", "<\x16\x03\x03hello", ">\x17\x03\x03request", "<\x17\x03\x03ticket"],
        &[">PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", "<\0\0\0\x04\0\0\0\0\0"],
        &["<220 ready\r\n", ">EHLO a\r\n", "<250 ok\r\n"],
        &[GET, "<HTTP/1.1 200 OK\r\nContent-Length: -1\r\n\r\n"],
        &[GET, CHUNKED, "<ffffffffffffffff\r\n0\r\n\r\n"],
        &[">GET"],
    ] {
        assert!(awaits(turns), "{turns:?}");
    }
}

#[test]
fn a_client_that_has_sent_nothing_waits_for_no_answer() {
    assert!(!awaits(&[]) && !awaits(&["<SSH-2.0-banner\r\n"]));
}
