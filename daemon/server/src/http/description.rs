//! What `/openapi.json` says of every route, so that no route need repeat it.

use std::collections::BTreeMap;

use axum::http::Method;
use ramet_protocol::api::Failure;
use ramet_protocol::limits::MAX_IDEMPOTENCY_KEY_BYTES;
use utoipa::OpenApi as _;
use utoipa::openapi::path::{Operation, Parameter, ParameterBuilder, ParameterIn};
use utoipa::openapi::request_body::RequestBody;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{
    Content, HeaderBuilder, ObjectBuilder, OpenApi, Ref, RefOr, Required, ResponseBuilder, Schema, Type,
};

use super::idempotency::{REPLAYED_HEADER, takes_key};
use crate::idempotency::KEY_HEADER;

#[derive(utoipa::OpenApi)]
#[openapi(
    info(title = "Ramet", description = "Linux VMs that sleep on disk, wake fast and fork."),
    components(schemas(Failure)),
    security(("apiKey" = []))
)]
struct Base;

pub fn base() -> OpenApi {
    let mut description = Base::openapi();
    let key = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    description.components.get_or_insert_default().add_security_scheme("apiKey", key);
    description
}

/// Gives each operation its error replies, the parameters in its path, and its `Idempotency-Key`.
pub fn complete(mut description: OpenApi) -> OpenApi {
    let schemas = description.components.clone().unwrap_or_default().schemas;
    for (path, item) in &mut description.paths.paths {
        for (method, operation) in [
            (Method::GET, &mut item.get),
            (Method::POST, &mut item.post),
            (Method::PUT, &mut item.put),
            (Method::PATCH, &mut item.patch),
            (Method::DELETE, &mut item.delete),
        ] {
            let Some(operation) = operation else { continue };
            add_path_parameters(path, operation);
            if takes_key(&method, path) {
                add_key(operation);
            }
            add_replies(operation);
            if let Some(body) = operation.request_body.as_mut() {
                body.required =
                    Some(if can_be_empty(body, &schemas) { Required::False } else { Required::True });
            }
        }
    }
    description
}

/// No body reads as `{}`.
fn can_be_empty(body: &RequestBody, schemas: &BTreeMap<String, RefOr<Schema>>) -> bool {
    let schema = body.content.get("application/json").and_then(|content| content.schema.as_ref());
    let Some(RefOr::Ref(named)) = schema else { return false };
    let schema = named.ref_location.rsplit('/').next().and_then(|name| schemas.get(name));
    matches!(schema, Some(RefOr::T(Schema::Object(object))) if object.required.is_empty())
}

fn add_replies(operation: &mut Operation) {
    let replies = &mut operation.responses.responses;
    for (status, reply) in replies.iter_mut() {
        if let RefOr::T(reply) = reply
            && reply.description.is_empty()
        {
            reply.description = if status == "101" { "A WebSocket." } else { "Success." }.into();
        }
    }
    for (status, meaning) in [
        ("4XX", "The request is refused, or its VM failed."),
        ("5XX", "The host failed, is full, or is shutting down."),
    ] {
        let failure = Content::new(Some(Ref::from_schema_name("Failure")));
        let reply = ResponseBuilder::new().description(meaning).content("application/json", failure);
        replies.insert(status.into(), reply.build().into());
    }
}

fn add_key(operation: &mut Operation) {
    let key = ParameterBuilder::new()
        .name(KEY_HEADER)
        .parameter_in(ParameterIn::Header)
        .description(Some(
            "For a day, the same request with this key gets the same reply, and is not done again.",
        ))
        .schema(Some(text().max_length(Some(MAX_IDEMPOTENCY_KEY_BYTES))));
    operation.parameters.get_or_insert_default().push(key.build());
    if let Some(RefOr::T(reply)) = operation.responses.responses.get_mut("200") {
        let header = HeaderBuilder::new().schema(text()).description(Some("`true` on a stored reply."));
        reply.headers.insert(REPLAYED_HEADER.into(), header.build());
    }
}

fn add_path_parameters(path: &str, operation: &mut Operation) {
    let names = path.split('/').filter_map(|segment| segment.strip_prefix('{')?.strip_suffix('}'));
    for (position, name) in names.enumerate() {
        let parameters = operation.parameters.get_or_insert_default();
        if !parameters.iter().any(|known| known.name == name && known.parameter_in == ParameterIn::Path) {
            parameters.insert(position, path_parameter(name));
        }
    }
}

fn path_parameter(name: &str) -> Parameter {
    let (meaning, schema) = match name {
        "id" => (Some("An id or a name."), text()),
        "path" => (Some("In the guest, from its root. Slashes may be escaped or not."), text()),
        "service" => (Some("With or without `.service`."), text()),
        "port" => {
            (None, ObjectBuilder::new().schema_type(Type::Integer).minimum(Some(1)).maximum(Some(u16::MAX)))
        }
        _ => (None, text()),
    };
    let parameter = ParameterBuilder::new().name(name).parameter_in(ParameterIn::Path);
    parameter.required(Required::True).description(meaning).schema(Some(schema)).build()
}

fn text() -> ObjectBuilder {
    ObjectBuilder::new().schema_type(Type::String).min_length(Some(1))
}
