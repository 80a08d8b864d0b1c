use ramet_protocol::api::{EventDetails, EventKind};

use super::*;

impl Api {
    async fn over_tcp(&self, method: &str, route: &str, key: &str) -> (u16, String) {
        let request =
            Request::builder().method(method).uri(route).header("Authorization", format!("Bearer {key}"));
        let router = self.daemon.listener(ListenerKind::Tcp);
        let (head, body) = router.oneshot(request.body(Body::empty()).unwrap()).await.unwrap().into_parts();
        (head.status.as_u16(), String::from_utf8(to_bytes(body, usize::MAX).await.unwrap().into()).unwrap())
    }

    pub(super) async fn scrape(&self) -> String {
        self.over_tcp("GET", "/metrics", "key").await.1
    }
}

#[tokio::test]
async fn a_scrape_needs_the_key_and_counts_vms_events_and_requests_by_their_templates() {
    let api = Api::new();
    api.add_stopped_vm("a");
    let details = EventDetails { duration_ms: Some(300), ..EventDetails::default() };
    api.daemon.engine.journal().announce_with(EventKind::Checkpointed, "vm-000000000001", None, details);
    assert_eq!(api.over_tcp("GET", "/metrics", "wrong").await.0, 401);
    for (method, route) in [("GET", "/v1/vms/ghost"), ("GET", "/v1/vms/ghost2"), ("GHOST", "/ghost")] {
        api.over_tcp(method, route, "key").await;
    }
    let page = api.scrape().await;
    for line in [
        r#"ramet_vms{state="stopped"} 1"#,
        r#"ramet_events_total{kind="checkpointed"} 1"#,
        r#"ramet_events_total{kind="crashed"} 0"#,
        r#"ramet_verb_duration_seconds_sum{verb="checkpoint"} 0.3"#,
        r#"ramet_http_requests_total{method="GET",route="/v1/vms/{id}",status="404"} 2"#,
        r#"ramet_http_requests_total{method="GET",route="other",status="401"} 1"#,
    ] {
        assert!(page.lines().any(|served| served == line), "{line}\n{page}");
    }
    assert!(!page.to_lowercase().contains("ghost"), "{page}");
}

fn names(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').filter(|word| word.starts_with("ramet_"))
}

#[tokio::test]
async fn the_example_alerts_name_only_what_is_served_and_the_manual_names_all_of_it() {
    let config = Config::parse("bucket.url = 's3://bucket'").unwrap();
    let api = Api::configured(tempfile::tempdir().unwrap(), config);
    api.daemon.engine.add_bucket_metrics();
    // Webhooks and requests are served only once there has been one. This one gets no event.
    let receiver = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let webhook = format!(r#"{{"url": "http://{}/"}}"#, receiver.local_addr().unwrap());
    let (status, reply) = api.call("POST", "/v1/webhooks", &webhook).await;
    assert!(status < 300, "{reply}");
    api.scrape().await;
    let page = api.scrape().await;
    let served: Vec<_> = page.lines().filter(|line| line.starts_with("# TYPE")).flat_map(names).collect();
    let alerts = include_str!("../../../../../docs/examples/prometheus/alerts.yml");
    assert!(names(alerts).count() > 10);
    for name in names(alerts) {
        assert!(served.contains(&name.trim_end_matches("_bucket")), "{name}");
    }
    for kind in alerts.split("kind=\"").skip(1).filter_map(|rest| rest.split('"').next()) {
        assert!(page.contains(&format!("ramet_events_total{{kind=\"{kind}\"}}")), "{kind}");
    }
    let manual: Vec<_> = names(include_str!("../../../../../docs/guides/monitoring.md")).collect();
    served.iter().for_each(|name| assert!(manual.contains(name), "docs/guides/monitoring.md lacks {name}"));
}
