//! `match` and `except`.

use std::{collections::BTreeSet, fmt::Display, str::FromStr};

use http::{HeaderName, Method};

use super::{
    databases, fields,
    lists::{self, Owner},
    node::{Node, suggest},
};
use crate::request::{KeyPart, Matcher, ValuePatterns};

/// The names that a matcher's `route` may use.
pub(super) type RouteNames = BTreeSet<String>;

pub(super) fn read(node: Node<'_>, routes: &RouteNames) -> Option<Matcher> {
    node.require(node.is_table(), format!("a matcher is a table: write {} = {{ path = \"/login\" }}", node.name))?;
    node.require(!node.entries().is_empty(), "an empty matcher holds for every request: give it a field")?;
    let table = node.table(fields::MATCHER)?;
    let values = |node: Node<'_>| Some(ValuePatterns::new(&node.each(|item| item.text())?));
    let named = |field| table.get(field).map(|node| node.entries()).unwrap_or_default().into_iter();
    let route = |item: Node<'_>| {
        let name = item.text()?;
        if routes.contains(&name) {
            return Some(name);
        }
        // Finding the nearest name takes a pass over them all.
        if item.source.has_room_for_mistakes() {
            let known: Vec<&str> = routes.iter().map(String::as_str).collect();
            item.reject(format!("there is no route `{name}`: {}", suggest(&name, &known)));
        }
        None
    };
    Some(Matcher {
        paths: table.read("path", |node| node.each(|item| item.parse())).unwrap_or_default(),
        methods: table.read("method", |node| node.each(|item| item.with(method))).unwrap_or_default(),
        hosts: table.read("host", |node| node.each(|item| item.parse())).unwrap_or_default(),
        addresses: table.read("ip", |node| lists::addresses(node, Owner::Matcher)),
        asns: table.read("asn", |node| from_database(node, &KeyPart::Asn)).unwrap_or_default(),
        countries: table.read("country", |node| from_database(node, &KeyPart::Country)).unwrap_or_default(),
        headers: named("header")
            .filter_map(|node| Some((node.check(header_name(node.name))?, values(node)?)))
            .collect(),
        queries: named("query").filter_map(|node| Some((node.name.into(), values(node)?))).collect(),
        routes: table.read("route", |node| node.each(route)).unwrap_or_default(),
    })
}

fn from_database<T: FromStr<Err: Display>>(node: Node<'_>, field: &KeyPart) -> Option<Vec<T>> {
    databases::require(node, field)?;
    node.each(|item| item.parse())
}

fn method(text: &str) -> Result<Method, &'static str> {
    let one_word = text.bytes().all(|byte| byte.is_ascii_alphabetic() || byte == b'-');
    let method = text.to_ascii_uppercase().parse().ok().filter(|method| one_word && method != "ALL" && method != "ANY");
    method.ok_or("a method is one word; write several as [\"GET\", \"POST\"], and leave it out for all")
}

pub(super) fn header_name(text: &str) -> Result<HeaderName, String> {
    text.parse().map_err(|_| format!("`{}` is not a header's name: write one such as X-Api-Key", text.escape_debug()))
}
