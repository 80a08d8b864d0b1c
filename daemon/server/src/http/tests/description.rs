use std::collections::HashSet;

use super::*;

const FILE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/openapi.json");
const MANUAL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/reference/routes.md");
const UPDATE: &str = "RAMET_UPDATE_OPENAPI";

async fn description(api: &Api) -> Value {
    let mut description = api.call("GET", "/openapi.json", "").await.1;
    description.sort_all_objects();
    description
}

#[tokio::test]
async fn the_checked_in_description_is_current() {
    let current = format!("{:#}\n", description(&Api::new()).await);
    if std::env::var_os(UPDATE).is_some() {
        fs::write(FILE, &current).unwrap();
    }
    assert!(
        fs::read_to_string(FILE).is_ok_and(|file| file == current),
        "docs/openapi.json is out of date; rewrite it with `make docs`"
    );
}

#[tokio::test]
async fn the_description_defines_every_schema_that_it_names() {
    let description = description(&Api::new()).await;
    for rest in description.to_string().split("#/components/schemas/").skip(1) {
        let name = rest.split('"').next().unwrap();
        assert!(description["components"]["schemas"][name].is_object(), "{name}");
    }
}

#[tokio::test]
async fn every_described_operation_is_routed_whole_and_in_the_manual() {
    let api = Api::new();
    let mut ids = HashSet::new();
    let manual = fs::read_to_string(MANUAL).unwrap();
    for (path, item) in description(&api).await["paths"].as_object().unwrap() {
        assert!(manual.contains(&format!(" {path}`")), "{path}");
        for (method, operation) in item.as_object().unwrap() {
            assert!(ids.insert(operation["operationId"].to_string()), "{method} {path}");
            let parameters = operation["parameters"].as_array().cloned().unwrap_or_default();
            let in_path = parameters.iter().filter(|parameter| parameter["in"] == "path");
            assert_eq!(in_path.count(), path.matches('{').count(), "{method} {path}");
            assert!(operation["responses"]["4XX"].is_object(), "{method} {path}");

            // Each route refuses this name before it does anything.
            let route = format!("{}?no-such=1", path.replace("{port}", "1").replace(['{', '}'], ""));
            api.refuses(&method.to_uppercase(), &route, "", "UNSUPPORTED_OPTION", "no-such").await;
        }
    }
}
