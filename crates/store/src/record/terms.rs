//! What a take has to have in common with the one that it resumes.

use compress::internal::FilterName;
use compress::{Codec, Spec};
use serde::{Deserialize, Serialize};

use crate::Recipient;
use crate::id::Source;

/// With other terms, the volumes of an earlier run could not be read as part of this backup, or
/// would only be dead weight in it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ResumeTerms {
    source: Source,
    is_incremental: bool,
    codec: Codec,
    filter: Option<FilterName>,
    recipients: Vec<String>,
    copies: usize,
    parity: usize,
}

impl ResumeTerms {
    /// The level of `compression` may change from run to run.
    pub fn new(
        source: &Source,
        is_incremental: bool,
        compression: Spec,
        recipients: &[Recipient],
        copies: usize,
        parity: usize,
    ) -> Self {
        let mut recipients: Vec<_> = recipients.iter().map(ToString::to_string).collect();
        recipients.sort_unstable();
        let (source, codec, filter) =
            (source.clone(), compression.codec(), compression.filter_name());
        Self { source, is_incremental, codec, filter, recipients, copies, parity }
    }

    /// How the earlier run with these terms differs from one with `new`, to follow "it".
    pub fn difference(&self, new: &Self) -> Option<String> {
        let kind = if self.is_incremental { "incremental" } else { "full" };
        let filter = self.filter.map(|name| format!(":{name}")).unwrap_or_default();
        Some(match self {
            _ if self.source != new.source => format!("was of {}", self.source),
            _ if self.is_incremental != new.is_incremental => format!("was {kind}"),
            _ if (self.codec, self.filter) != (new.codec, new.filter) => {
                format!("had -Z {}{filter}", self.codec)
            }
            _ if self.copies != new.copies => format!("had --copies {}", self.copies),
            _ if self.parity != new.parity => format!("had --parity {}", self.parity),
            _ if self.recipients == new.recipients => return None,
            _ if self.recipients.is_empty() => "was not encrypted".into(),
            _ => format!("was encrypted to {}", self.recipients.join(" and ")),
        })
    }
}
