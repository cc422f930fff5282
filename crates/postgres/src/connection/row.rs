//! One row of a query's result.

use std::str::{self, FromStr};

use bytes::Bytes;
use fallible_iterator::FallibleIterator;
use postgres_protocol::message::backend::DataRowBody;

use super::error::{Error, Failure, one_line};

/// Values in PostgreSQL's text format, by column index from zero.
#[derive(Clone, Debug)]
pub struct Row {
    values: Vec<Option<Bytes>>,
}

impl Row {
    pub(super) fn new(body: &DataRowBody) -> Result<Self, Failure> {
        let values = body
            .ranges()
            .map(|range| Ok(range.map(|range| body.buffer_bytes().slice(range))))
            .collect()
            .map_err(Failure::malformed)?;
        Ok(Self { values })
    }

    /// The value as sent, or `None` if it is NULL or there is no such column.
    pub fn bytes(&self, index: usize) -> Option<&[u8]> {
        self.values.get(index)?.as_deref()
    }

    /// The value, which must be present and valid UTF-8.
    pub fn text(&self, index: usize) -> Result<&str, Error> {
        match self.values.get(index) {
            None => Err(bad_column(index, "is missing")),
            Some(None) => Err(bad_column(index, "is NULL")),
            Some(Some(bytes)) => {
                str::from_utf8(bytes).map_err(|_| bad_column(index, "is not valid UTF-8"))
            }
        }
    }

    /// The value, parsed. PostgreSQL writes booleans as `t` and `f`; cast them to `text` first.
    pub fn parse<T: FromStr>(&self, index: usize) -> Result<T, Error> {
        let text = self.text(index)?;
        text.parse().map_err(|_| {
            let problem = format!("has the unexpected value {:?}", one_line(text));
            bad_column(index, &problem)
        })
    }
}

fn bad_column(index: usize, problem: &str) -> Error {
    let problem = problem.to_owned();
    Failure::Column { index, problem }.into()
}
