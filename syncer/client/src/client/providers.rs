//! What a client asks about providers, and of them.

use std::sync::Arc;

use reqwest::Method;

use super::Client;
use crate::{
    Failure, authors, operations,
    operations::{Operation, Operations},
    transport::Request,
};

impl Client {
    pub async fn operation(&self, id: &str) -> Result<Operation, Failure> {
        operations::one(&self.caller(false), id).await
    }

    pub async fn operations(
        &self,
        limit: usize,
        cursor: Option<&str>,
    ) -> Result<Operations, Failure> {
        operations::page(&self.caller(false), limit, cursor).await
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
