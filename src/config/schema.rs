//! The file's JSON Schema, for editors.

use serde_json::{Map, Value, json};

use super::fields::{FILE, Type};

/// The schema of a file in its usual spelling.
pub fn schema() -> Value {
    let mut schema = of(&Type::Table(FILE));
    schema["$schema"] = "http://json-schema.org/draft-07/schema#".into();
    schema["title"] = "Penstock configuration".into();
    schema
}

fn of(kind: &Type) -> Value {
    let or_variable = |plain: Value| json!({ "anyOf": [plain, { "type": "string", "pattern": "\\$\\{" }] });
    match kind {
        Type::Text => json!({ "type": "string" }),
        Type::Integer => or_variable(json!({ "type": "integer", "minimum": 0 })),
        Type::Boolean => or_variable(json!({ "type": "boolean" })),
        Type::Choice(words) => or_variable(json!({ "enum": words })),
        Type::List(item) => json!({ "anyOf": [of(item), { "type": "array", "items": of(item) }] }),
        Type::Named(value) => json!({ "type": "object", "additionalProperties": of(value) }),
        Type::Either(one, other) => json!({ "anyOf": [of(one), of(other)] }),
        Type::Table(fields) => {
            let mut properties = Map::new();
            for field in *fields {
                properties.entry(field.name).or_insert(of(&field.kind))["description"] = field.help.into();
            }
            json!({ "type": "object", "properties": properties, "additionalProperties": false })
        }
    }
}
