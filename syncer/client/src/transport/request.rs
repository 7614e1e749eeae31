//! What is to be sent, as a value: after a refused token it is sent again.

use std::time::Duration;

use reqwest::{
    Method,
    header::{CONTENT_TYPE, HeaderMap, HeaderValue},
};

use crate::payload::Payload;

const HEALTH: &str = "health";

#[derive(Default)]
pub struct Request<'a> {
    pub method: Method,
    /// Below the workspace.
    pub route: &'static str,
    /// Further path segments, which are escaped.
    pub ids: &'a [&'a str],
    pub query: Vec<(&'static str, &'a str)>,
    pub token_in_query: bool,
    pub headers: HeaderMap,
    pub payload: Option<Payload>,
    /// Replaces the ordinary time limit.
    pub silence: Option<Duration>,
    /// Whether the ordinary limit still holds until such a request has met it.
    pub has_short_first_try: bool,
}

impl<'a> Request<'a> {
    pub fn new(method: Method, route: &'static str) -> Self {
        Self { method, route, ..Self::default() }
    }

    pub fn health() -> Self {
        Self::new(Method::GET, HEALTH)
    }

    pub(super) fn is_about_the_workspace(&self) -> bool {
        self.route != HEALTH
    }

    /// Adds a parameter, unless `value` is nothing.
    pub fn query(mut self, name: &'static str, value: impl Into<Option<&'a str>>) -> Self {
        self.query.extend(value.into().map(|value| (name, value)));
        self
    }

    pub fn json(mut self, payload: Payload) -> Self {
        self.headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        Self { payload: Some(payload), ..self }
    }

    pub fn silence(self, silence: Duration) -> Self {
        Self { silence: Some(silence), ..self }
    }

    pub fn short_first_try(self, has_short_first_try: bool) -> Self {
        Self { has_short_first_try, ..self }
    }
}
