//! The arguments of `pbackup find`.

use clap::Args;
use clap::builder::NonEmptyStringValueParser;
use jiff::Timestamp;

use super::{JobsArgs, RepoArgs, time};

#[derive(Args)]
#[command(before_help = "\
Examples:
  # What was lost in the last two hours?
  pbackup find --cluster main --since 2h
  # What happened to one table this week?
  pbackup find --cluster main --since 7d --database shop --table orders")]
pub struct FindArgs {
    #[command(flatten)]
    pub repo: RepoArgs,
    /// From this long ago, such as 2h, or from this time [default: 24h before --until]
    #[arg(long, value_name = "TIME", value_parser = time::parse_or_ago)]
    pub since: Option<Timestamp>,
    /// Up to this long ago, or up to this time: '2026-12-24 18:00+01' [default: now]
    #[arg(long, value_name = "TIME", value_parser = time::parse_or_ago)]
    pub until: Option<Timestamp>,
    /// Only in this database
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    pub database: Option<String>,
    /// Only this table and its partitions, with or without its schema
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    pub table: Option<String>,
    #[command(flatten)]
    pub jobs: JobsArgs,
}
