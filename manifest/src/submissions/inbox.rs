//! Remembers the objects that this process has put in the inbox, so that it can delete them once they are settled.

use parking_lot::Mutex;
use siltlog_metadata::{Session, State, Submission};

/// The inbox objects that this process has written, or has tried to.
#[derive(Default)]
pub(crate) struct InboxObjects(Mutex<Vec<InboxObject>>);

struct InboxObject {
    key: String,
    session: Session,
    last_number: u64,
}

impl InboxObjects {
    /// `last` is the last submission in the object at `key`.
    pub fn record(&self, key: String, last: &Submission) {
        self.0.lock().push(InboxObject { key, session: last.session, last_number: last.number });
    }

    /// Forgets the objects none of whose submissions can land after `state`, and returns their keys.
    pub fn take_settled(&self, state: &State) -> Vec<String> {
        let is_settled = |object: &mut InboxObject| state.is_number_spent(object.session, object.last_number);
        self.0.lock().extract_if(.., is_settled).map(|object| object.key).collect()
    }
}
