//! What a token says about itself. Nothing is verified: the service decides, and this only spares
//! requests that it would refuse. So where services differ, the more generous reading holds.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD_INDIFFERENT};
use jiff::Timestamp;
use serde_json::Value;

/// The default allows everything.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Grants {
    scopes: Vec<String>,
    expires_at: Option<Timestamp>,
    agent: String,
}

/// One scope that concerns files.
struct FileScope<'a> {
    action: &'a str,
    /// Nothing, for a bare scope, which any scope with a pattern narrows.
    pattern: Option<&'a str>,
}

impl Grants {
    /// A token that is not a readable JWT is allowed everything.
    pub fn of_token(token: &str) -> Self {
        let claims =
            token.split('.').nth(1).and_then(|part| URL_SAFE_NO_PAD_INDIFFERENT.decode(part).ok());
        let claims: Value =
            claims.and_then(|json| serde_json::from_slice(&json).ok()).unwrap_or_default();
        let scopes = match claims.get("scopes").filter(|it| !it.is_null()).or(claims.get("scope")) {
            Some(Value::Array(list)) => {
                list.iter().filter_map(Value::as_str).map(|scope| scope.trim().into()).collect()
            }
            Some(Value::String(text)) => text.split_whitespace().map(str::to_owned).collect(),
            _ => Vec::new(),
        };
        let expires_at =
            claims["exp"].as_f64().and_then(|seconds| Timestamp::from_second(seconds as i64).ok());
        let agent = claims["agent_name"].as_str().or(claims["sub"].as_str()).unwrap_or_default();
        Self { scopes, expires_at, agent: agent.into() }
    }

    pub fn of_scopes(scopes: Vec<String>) -> Self {
        Self { scopes, ..Self::default() }
    }

    pub fn may_write(&self, remote_path: &str) -> bool {
        self.allows("write", remote_path)
    }

    pub fn may_read(&self, remote_path: &str) -> bool {
        self.allows("read", remote_path)
    }

    pub fn expires_at(&self) -> Option<Timestamp> {
        self.expires_at
    }

    pub fn agent(&self) -> &str {
        &self.agent
    }

    pub fn scopes(&self) -> &[String] {
        &self.scopes
    }

    /// Whether a `workspace:` scope allows writing, which opens the single-file route but not the bulk one.
    pub fn writes_by_workspace_scope(&self) -> bool {
        let scopes = self.scopes.iter().filter(|scope| scope.starts_with("workspace:"));
        scopes.filter_map(|scope| FileScope::parse(scope)).any(|scope| scope.covers("write"))
    }

    fn allows(&self, action: &str, path: &str) -> bool {
        let known = || self.scopes.iter().filter_map(|scope| FileScope::parse(scope));
        let relevant = || known().filter(|scope| scope.covers(action));
        let mut patterns = relevant().filter_map(|scope| scope.pattern).peekable();
        if patterns.peek().is_some() {
            return patterns.any(|pattern| matches(pattern, path));
        }
        // A token with no scope that we understand is left to the service.
        relevant().next().is_some() || known().next().is_none()
    }
}

impl<'a> FileScope<'a> {
    fn parse(scope: &'a str) -> Option<Self> {
        let mut parts = scope.splitn(4, ':');
        match (parts.next()?, parts.next()?, parts.next()) {
            ("fs", action, None) => Some(Self { action, pattern: None }),
            ("relayfile" | "*", "fs" | "*", Some(action)) | ("workspace", _, Some(action)) => {
                Some(Self { action, pattern: Some(parts.next().map_or("*", str::trim)) })
            }
            _ => None,
        }
    }

    fn covers(&self, action: &str) -> bool {
        self.action == action || matches!(self.action, "manage" | "*")
    }
}

/// A final star ends a string prefix; any other pattern names a subtree.
fn matches(pattern: &str, path: &str) -> bool {
    let subtree = pattern.strip_suffix("/**").unwrap_or(pattern);
    let prefix = subtree.strip_suffix('*');
    let below = path.strip_prefix(subtree.trim_end_matches('/'));
    prefix.is_some_and(|prefix| path.starts_with(prefix))
        || below.is_some_and(|tail| tail.is_empty() || tail.starts_with('/'))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn grants(claims: Value) -> Grants {
        Grants::of_token(&format!(
            "relay_pa_head.{}.signature",
            URL_SAFE_NO_PAD_INDIFFERENT.encode(claims.to_string())
        ))
    }

    #[test]
    fn writing_is_denied_only_where_the_scopes_say_so() {
        for (scopes, path, allowed) in [
            ("fs:read", "/a", false),
            ("fs:read fs:write", "/a", true),
            ("ops:read something:new", "/a", true),
            ("relayfile:fs:write:/d/**", "/d", true),
            ("relayfile:fs:write:/d/**", "/d/e/f", true),
            ("relayfile:fs:write:/d/**", "/dx", false),
            ("relayfile:fs:manage:/d/*", "/d/e/f", true),
            ("relayfile:fs:write:/d/*", "/d", false),
            ("relayfile:fs:write:/d/pre*", "/d/prefix", true),
            ("relayfile:fs:write:/d", "/d/e", true),
            ("relayfile:fs:write:/**", "/a", true),
            ("*:*:*", "/a", true),
            ("relayfile:fs:read:*", "/a", false),
            ("fs:write workspace:x:write:/d/**", "/e", false),
            ("fs:write workspace:x:read:/d/**", "/e", true),
        ] {
            assert_eq!(
                grants(json!({ "scopes": scopes })).may_write(path),
                allowed,
                "{scopes} on {path}"
            );
        }
    }

    #[test]
    fn claims_are_read_in_each_spelling_and_an_opaque_token_is_allowed_everything() {
        let grants = grants(json!({ "scope": ["fs:write"], "exp": 60 }));
        assert!(grants.may_write("/a") && !grants.may_read("/a"));
        assert_eq!(grants.expires_at(), Timestamp::from_second(60).ok());
        assert_eq!(Grants::of_token("opaque"), Grants::default());
        assert!(Grants::default().may_read("/a"));
    }
}
