//! What `/openapi.json` says of every route, so that no route need repeat it.

use ramet_protocol::api::Failure;
use utoipa::openapi::path::{Operation, Parameter, ParameterBuilder, ParameterIn};
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{Content, OpenApi, Ref, Required, ResponseBuilder};
use utoipa::{OpenApi as _, PartialSchema};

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

/// Gives each operation the error reply, and the parameters in its path.
pub fn complete(mut description: OpenApi) -> OpenApi {
    let failure = Content::new(Some(Ref::from_schema_name("Failure")));
    let failure =
        ResponseBuilder::new().description("An error.").content("application/json", failure).build();
    for (path, item) in &mut description.paths.paths {
        for operation in
            [&mut item.get, &mut item.post, &mut item.put, &mut item.delete].into_iter().flatten()
        {
            operation
                .responses
                .responses
                .entry("default".to_owned())
                .or_insert_with(|| failure.clone().into());
            add_path_parameters(path, operation);
        }
    }
    description
}

fn add_path_parameters(path: &str, operation: &mut Operation) {
    for name in path.split('/').filter_map(|segment| segment.strip_prefix('{')?.strip_suffix('}')) {
        let parameters = operation.parameters.get_or_insert_default();
        if parameters.iter().all(|parameter| parameter.name != name) {
            parameters.push(path_parameter(name));
        }
    }
}

fn path_parameter(name: &str) -> Parameter {
    ParameterBuilder::new()
        .name(name)
        .parameter_in(ParameterIn::Path)
        .required(Required::True)
        .description((name == "id").then_some("An id or a name."))
        .schema(Some(String::schema()))
        .build()
}
