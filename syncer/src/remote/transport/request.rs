//! What is to be sent, as a value: after a refused token it is sent again.

use std::time::Duration;

use reqwest::{
    Method,
    header::{CONTENT_TYPE, HeaderMap, HeaderValue},
};

use crate::remote::payload::Payload;

const HEALTH: &str = "health";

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
}

impl<'a> Request<'a> {
    pub fn new(method: Method, route: &'static str) -> Self {
        Self {
            method,
            route,
            ids: &[],
            query: Vec::new(),
            token_in_query: false,
            headers: HeaderMap::new(),
            payload: None,
            silence: None,
        }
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
}
