//! Each source of a role's credentials.

use std::fs;

use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::IntoResponse;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use serde_json::json;
use tempfile::NamedTempFile;

use super::assert_fails;
use super::mock::{Mock, header};
use crate::Role;

/// Credentials that have expired are fetched again for each request.
const EXPIRATION: &str = "2020-01-01T00:00:00Z";

fn role(variables: &[(&str, &str)]) -> Role {
    Role(variables.iter().map(|&(name, value)| (name.into(), value.into())).collect())
}

fn as_json(key: &str, token: &str) -> String {
    json!({"AccessKeyId": key, "SecretAccessKey": "s", "Token": token, "Expiration": EXPIRATION}).to_string()
}

/// An empty bucket that admits only the role. All other paths go to `issue`, which may refuse.
async fn cloud(issue: impl Fn(&Parts) -> Option<String> + Send + 'static) -> Mock {
    Mock::start(move |request, _| {
        if !request.uri.path().starts_with("/bucket/") {
            return issue(request).ok_or((StatusCode::FORBIDDEN, "bad token")).into_response();
        }
        let is_role = header(request, "authorization").contains("Credential=ROLE/")
            && header(request, "x-amz-security-token") == "session";
        if is_role { StatusCode::NOT_FOUND } else { StatusCode::FORBIDDEN }.into_response()
    })
    .await
}

/// The cloud takes only the token `fresh`, which comes to the file after the bucket was opened.
async fn assert_follows_token(cloud: &Mock, role: Role, file: &NamedTempFile) {
    fs::write(file, "stale-secret").unwrap();
    let bucket = cloud.bucket(Some(role)).unwrap();
    assert!(!assert_fails(bucket.check().await, "bad token").contains("stale-secret"));
    fs::write(file, "fresh").unwrap();
    assert!(!bucket.check().await.unwrap());
}

#[tokio::test]
async fn a_web_identity_is_exchanged_for_credentials() {
    let cloud = cloud(|request| {
        let query = request.uri.query()?;
        let is_ours = query.contains("RoleArn=arn&") && query.ends_with("WebIdentityToken=fresh");
        is_ours.then(|| {
            format!(
                "<Response><AssumeRoleWithWebIdentityResult><Credentials><AccessKeyId>ROLE</AccessKeyId>\
                 <SecretAccessKey>s</SecretAccessKey><SessionToken>session</SessionToken>\
                 <Expiration>{EXPIRATION}</Expiration></Credentials></AssumeRoleWithWebIdentityResult>\
                 </Response>"
            )
        })
    })
    .await;
    let file = NamedTempFile::new().unwrap();
    let role = role(&[
        ("AWS_WEB_IDENTITY_TOKEN_FILE", file.path().to_str().unwrap()),
        ("AWS_ROLE_ARN", "arn"),
        ("AWS_ENDPOINT_URL_STS", &cloud.url),
    ]);
    assert_follows_token(&cloud, role, &file).await;
}

#[tokio::test]
async fn a_pods_agent_gives_credentials_for_its_token() {
    let cloud =
        cloud(|request| (header(request, "authorization") == "fresh").then(|| as_json("ROLE", "session")))
            .await;
    let file = NamedTempFile::new().unwrap();
    let role = role(&[
        ("AWS_CONTAINER_CREDENTIALS_FULL_URI", &format!("{}/v1/credentials", cloud.url)),
        ("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", file.path().to_str().unwrap()),
    ]);
    assert_follows_token(&cloud, role, &file).await;
}

#[tokio::test]
async fn a_machines_credentials_are_used_unless_no_header_can_hold_them() {
    for (key, token, is_valid) in
        [("ROLE", "session", true), ("RO\nLE", "session", false), ("ROLE", "\0", false)]
    {
        let cloud = cloud(move |request| match request.uri.path() {
            "/latest/meta-data/iam/security-credentials/name" => Some(as_json(key, token)),
            _ => Some("name".into()),
        })
        .await;
        let bucket = cloud.bucket(Some(role(&[("AWS_EC2_METADATA_SERVICE_ENDPOINT", &cloud.url)]))).unwrap();
        if is_valid {
            assert!(!bucket.check().await.unwrap());
        } else {
            assert_fails(bucket.check().await, "the role's key or token");
        }
    }
}

/// The address of ECS's agent is fixed, so no store is built.
#[test]
fn an_ecs_tasks_path_is_passed_on() {
    let role = role(&[("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "/v2/credentials/id")]);
    let builder = role.choose_source(AmazonS3Builder::new()).unwrap();
    let path = builder.get_config_value(&AmazonS3ConfigKey::ContainerCredentialsRelativeUri);
    assert_eq!(path.as_deref(), Some("/v2/credentials/id"));
}

#[test]
fn a_source_that_cannot_work_is_refused_by_name() {
    let refuses = |variables: &[(&str, &str)], words: &str| {
        assert_fails(role(variables).choose_source(AmazonS3Builder::new()), words);
    };
    let missing = ("AWS_WEB_IDENTITY_TOKEN_FILE", "/var/run/ramet-test/no-token");
    let arn = ("AWS_ROLE_ARN", "arn");
    refuses(&[missing], "AWS_ROLE_ARN is not");
    refuses(&[missing, arn], "which AWS_WEB_IDENTITY_TOKEN_FILE names");
    refuses(&[("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", ".invalid/")], "does not start with a slash");

    let remote = ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "http://agent.invalid/");
    refuses(&[remote], "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE is not");
    refuses(&[remote, ("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", "/dev/null")], "neither an HTTPS URL");
    let present = ("AWS_WEB_IDENTITY_TOKEN_FILE", "/dev/null");
    refuses(&[present, arn, ("AWS_ENDPOINT_URL_STS", "sts.invalid")], "AWS_ENDPOINT_URL_STS is neither");
}
