//! What a client asks about providers, and of them.

use std::sync::Arc;

use reqwest::Method;

use super::Client;
use crate::{
    Failure, authors,
    operations::{Operation, Operations},
    transport::Request,
};

const OPERATIONS: &str = "ops";

impl Client {
    pub async fn operation(&self, id: &str) -> Result<Operation, Failure> {
        let request = Request { ids: &[id], ..Request::new(Method::GET, OPERATIONS) };
        let answer = self.caller(false).send(&request).await?;
        let token = answer.token.clone();
        Ok(answer.json::<Operation>().await?.quoted(token.secret()))
    }

    pub async fn operations(
        &self,
        limit: usize,
        cursor: Option<&str>,
    ) -> Result<Operations, Failure> {
        let limit = limit.to_string();
        let request = Request::new(Method::GET, OPERATIONS).query("limit", &*limit);
        let answer = self.caller(false).send(&request.query("cursor", cursor)).await?;
        let token = answer.token.clone();
        let Operations { items, next_cursor } = answer.json().await?;
        Ok(Operations {
            items: items.into_iter().map(|operation| operation.quoted(token.secret())).collect(),
            next_cursor: next_cursor.filter(|next| !next.is_empty()),
        })
    }

    /// False for an operation that is known to be of another client's write.
    pub fn may_have_caused(&self, operation: &Operation) -> bool {
        let cause = operation.correlation_id.as_deref().filter(|id| !id.is_empty());
        let ours = self.transport.correlation_id.to_str().unwrap_or_default();
        let is_labelled =
            |id| authors::branch_of(id).is_some_and(|it| authors::label(it, ours) == id);
        cause.is_none_or(|id| id == ours || is_labelled(id))
    }

    /// Tells `listener` of each operation that an event announces, for as long as it returns true.
    pub fn on_operation(&self, listener: impl Fn(Arc<Operation>) -> bool + Send + 'static) {
        self.transport.listeners.add(Box::new(listener));
    }

    /// Has the service fetch a repository's records from GitHub.
    pub async fn materialize(&self, owner: &str, name: &str) -> Result<(), Failure> {
        let request = Request::new(Method::POST, "integrations/github/repos");
        let request = Request { ids: &[owner, name, "materialize"], ..request };
        self.caller(true).send(&request.silence(self.transport.config.write_timeout)).await?;
        Ok(())
    }
}
