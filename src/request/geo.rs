//! An address's autonomous system and country, from databases in MaxMind's format.

use std::{fmt, net::IpAddr, str::FromStr, sync::Arc};

use foldhash::HashMap;
use maxminddb::{LookupResult, MaxMindDbError, Reader, WithinOptions};
use serde::{Deserialize, de::IgnoredAny};

/// The number of an autonomous system: one provider's networks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Asn(u32);

/// A country's two letters in ISO 3166-1, in upper case.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Country([u8; 2]);

/// What is known of an address.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Geo {
    pub asn: Option<Asn>,
    pub country: Option<Country>,
}

pub struct Database {
    reader: Reader<Vec<u8>>,
    /// Every record, decoded, by its position in the file.
    records: HashMap<usize, Geo>,
    file_size: usize,
}

/// Where several know an address, the first wins.
#[derive(Clone, Default)]
pub struct Databases(pub Vec<Arc<Database>>);

/// The fields in which MaxMind, DB-IP, IPinfo and others keep the two.
#[derive(Deserialize)]
struct Record {
    autonomous_system_number: Option<Field>,
    asn: Option<Field>,
    country_code: Option<Field>,
    country: Option<Field>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Field {
    Number(u32),
    Text(String),
    Named { iso_code: String },
    Other(IgnoredAny),
}

impl Field {
    fn parse<T: FromStr>(self) -> Option<T> {
        match self {
            Self::Number(number) => number.to_string().parse().ok(),
            Self::Text(text) | Self::Named { iso_code: text } => text.parse().ok(),
            Self::Other(_) => None,
        }
    }
}

impl Geo {
    fn decode(found: &LookupResult<'_, Vec<u8>>) -> Result<Self, MaxMindDbError> {
        let Some(record) = found.decode::<Record>()? else { return Ok(Self::default()) };
        Ok(Self {
            asn: [record.autonomous_system_number, record.asn].into_iter().flatten().find_map(Field::parse),
            country: [record.country_code, record.country].into_iter().flatten().find_map(Field::parse),
        })
    }

    fn or(self, other: Self) -> Self {
        Self { asn: self.asn.or(other.asn), country: self.country.or(other.country) }
    }
}

impl Database {
    /// Reads every record, so that damage shows now and a request has nothing to decode.
    pub fn new(file: Vec<u8>) -> Result<Self, MaxMindDbError> {
        let file_size = file.len();
        let reader = Reader::from_source(file)?;
        let mut records = HashMap::default();
        for found in reader.networks(WithinOptions::default())? {
            let found = found?;
            if let Some(offset) = found.offset()
                && !records.contains_key(&offset)
            {
                records.insert(offset, Geo::decode(&found)?);
            }
        }
        Ok(Self { reader, records, file_size })
    }

    pub fn has_asns(&self) -> bool {
        self.records.values().any(|geo| geo.asn.is_some())
    }

    pub fn has_countries(&self) -> bool {
        self.records.values().any(|geo| geo.country.is_some())
    }

    /// A database of IPv4 alone knows no IPv6 address.
    fn look_up(&self, address: IpAddr) -> Option<Geo> {
        self.records.get(&self.reader.lookup(address).ok()?.offset()?).copied()
    }
}

impl Databases {
    pub fn look_up(&self, address: IpAddr) -> Geo {
        self.0.iter().filter_map(|database| database.look_up(address)).fold(Geo::default(), Geo::or)
    }

    /// The memory that they take.
    pub fn bytes(&self) -> usize {
        let bytes = |database: &Database| database.file_size + database.records.capacity() * size_of::<(usize, Geo)>();
        self.0.iter().map(|database| bytes(database)).sum()
    }
}

impl fmt::Debug for Databases {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} databases", self.0.len())
    }
}

impl FromStr for Asn {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let has_prefix = text.get(..2).is_some_and(|prefix| prefix.eq_ignore_ascii_case("as"));
        let digits = if has_prefix { text[2..].trim_start() } else { text };
        // Some databases give zero for an address that nobody announces.
        let number = digits.parse().ok().filter(|&number| number > 0);
        number.map(Self).ok_or("an autonomous system is a number such as 64496 or \"AS64496\"; write several as a list")
    }
}

impl fmt::Display for Asn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "AS{}", self.0)
    }
}

impl FromStr for Country {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match *text.to_ascii_uppercase().as_bytes() {
            [b'U', b'K'] => Err("the United Kingdom's code is \"GB\""),
            [first @ b'A'..=b'Z', second @ b'A'..=b'Z'] => Ok(Self([first, second])),
            _ => Err("a country is its two-letter code, such as \"DE\"; write several as a list"),
        }
    }
}

impl fmt::Display for Country {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.escape_ascii().fmt(f)
    }
}
