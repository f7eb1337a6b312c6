//! The check page, and the passes that its form is exchanged for.
//!
//! Forms and passes are signed, so the page and the test of a pass need no state. Only a form that
//! is valid is counted: against its address's `per_address`, once however often it is sent.

mod page;
mod target;
mod tokens;

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Response, StatusCode, header};

pub use self::{page::FORM_PATH, target::PageRequest};
use self::{
    page::Page,
    target::Target,
    tokens::{FORM_LIFE, Pass},
};
use super::{
    response::{RETRY_HINT, accepts_html, check_page_response, redirect_response},
    state::LimiterState,
};
use crate::{
    algorithm::{Bucket, Meter, Rate, SECOND, Span, Timestamp, Window},
    config::Challenge,
    request::{Client, Identity, Key, PassId},
    store::{Balance, Charge, CheckStatus, Mode, SigningKey, StoreError, Table, TableHandle, Terms},
};

/// The largest form that is read. The longest target fits, even with every byte escaped.
pub const MAX_FORM: u64 = 16 * 1024;

/// What the counts of `per_address` are called where a rule's name would be. No rule can have it.
pub const PASSES: &str = "(passes)";

pub struct ActiveChallenge {
    lasts: Span,
    /// The file's own. Without one, the store's is used.
    key: Option<SigningKey>,
    page: Page,
    /// The passes that each address has got.
    per_address: TableHandle,
    /// The forms that have got theirs.
    used_forms: TableHandle,
    state: Arc<LimiterState>,
}

/// A form as it was sent to [`FORM_PATH`].
pub struct Submission<'a> {
    pub body: &'a [u8],
    pub headers: &'a HeaderMap,
    pub client: Client,
    /// The client speaks HTTPS, to Penstock or to a proxy before it.
    pub is_secure: bool,
}

/// Why a form gets no pass.
pub enum NoPass {
    /// It is forged, early, expired or from another address. A browser is given a new one.
    Invalid(Option<Box<Response<Bytes>>>),
    /// The address has had all its passes, and gets the next after this long.
    Exhausted(Span),
    Unavailable,
}

impl ActiveChallenge {
    /// The counts carry over from `previous`, which was in force before a reload.
    pub(super) fn new(config: &Challenge, max_keys: usize, previous: Option<&Self>, state: Arc<LimiterState>) -> Self {
        let tables = match previous {
            Some(previous) => previous.tables(),
            None => [PASSES, "(forms)"].map(|name| Table::new(name, "challenge", max_keys).into()),
        };
        for table in &tables {
            table.reconfigure(max_keys);
        }
        let [per_address, used_forms] = meters(config);
        let key = config.secret.as_ref().map(|secret| SigningKey::new(secret.0.as_bytes()));
        if key.is_none() {
            state.store.make_secret();
        }
        Self {
            lasts: config.lasts,
            key,
            page: Page::new(config.page.as_deref()),
            per_address: TableHandle::new(&tables[0], "", per_address),
            used_forms: TableHandle::new(&tables[1], "", used_forms),
            state,
        }
    }

    /// The most memory that its counts take.
    pub fn bytes_for(config: &Challenge, max_keys: usize, on_redis: bool) -> usize {
        meters(config).iter().map(|meter| Table::bytes_for(max_keys, meter, false, on_redis)).sum()
    }

    pub(super) fn tables(&self) -> [Arc<Table>; 2] {
        [self.per_address.table.clone(), self.used_forms.table.clone()]
    }

    fn with_key<T>(&self, work: impl FnOnce(&SigningKey) -> Option<T>) -> Option<T> {
        match &self.key {
            Some(key) => work(key),
            None => work(self.state.store.secret().as_deref()?),
        }
    }

    /// The time that forms and passes go by.
    fn time(&self) -> Timestamp {
        self.state.store.common_time(self.state.clock.now())
    }

    /// The valid pass among a request's cookies.
    pub(super) fn pass_in(&self, headers: &HeaderMap) -> Option<PassId> {
        tokens::pass_cookies(headers).find_map(|cookie| {
            let pass = self.with_key(|key| Pass::from_cookie(cookie, key))?;
            pass.remaining(self.lasts, self.time()).map(|_| pass.id)
        })
    }

    /// The check page, with a form that leads back to the page that was asked for.
    pub(super) fn page_for(&self, request: &PageRequest<'_>) -> Option<Bytes> {
        self.page(request.client, &request.target())
    }

    fn page(&self, client: Client, target: &Target<'_>) -> Option<Bytes> {
        let token = self.with_key(|key| Some(tokens::form_token(client.network, target, self.time(), key)))?;
        Some(self.page.render(&token, target))
    }

    /// The check page as a queue gives it.
    pub fn busy_response(&self, request: &PageRequest<'_>) -> Option<Response<Bytes>> {
        Some(check_page_response(StatusCode::SERVICE_UNAVAILABLE, self.page_for(request)?, Some(RETRY_HINT)))
    }

    /// Exchanges a form for a pass, and sends the browser on to the page that it asked for.
    pub async fn redeem(&self, form: &Submission<'_>) -> Result<Response<Bytes>, NoPass> {
        let field = |wanted: &str| {
            let mut fields = form_urlencoded::parse(form.body);
            fields.find(|(name, _)| name == wanted).map(|(_, value)| value).unwrap_or_default()
        };
        let (token, target) = (field(page::TOKEN_FIELD), field(page::TARGET_FIELD));
        let target = Target::new(&target);
        let time = self.time();
        let signed = self.with_key(|key| Pass::from_form(&token, form.client.network, &target, key));
        // Another site's form must not choose a page for this one to open.
        let target = if signed.is_some() { target } else { Target::new("/") };
        let pass = signed.filter(|pass| pass.can_be_given_at(time));

        // A second tab's form must not replace the pass that the first has got.
        if self.pass_in(form.headers).is_some_and(|held| pass.is_none_or(|new| new.id != held)) {
            return Ok(redirect_response(target.to_header()));
        }
        let Some((pass, remaining)) = pass.and_then(|pass| Some((pass, pass.remaining(self.lasts, time)?))) else {
            let page = if accepts_html(form.headers) { self.page(form.client, &target) } else { None };
            return Err(NoPass::Invalid(
                page.map(|page| check_page_response(StatusCode::BAD_REQUEST, page, None).into()),
            ));
        };
        self.charge(pass.id, form.client).await?;

        let value = self.with_key(|key| Some(pass.to_cookie(key))).ok_or(NoPass::Unavailable)?;
        let secure = if form.is_secure { "; Secure" } else { "" };
        let cookie = format!("{value}; Path=/; Max-Age={}; HttpOnly; SameSite=Lax{secure}", remaining.div_ceil(SECOND));
        let mut response = redirect_response(target.to_header());
        response
            .headers_mut()
            .insert(header::SET_COOKIE, HeaderValue::try_from(cookie).map_err(|_| NoPass::Unavailable)?);
        Ok(response)
    }

    /// How many more passes a client's address can get.
    pub async fn inspect(&self, client: Client) -> Result<(Key, Balance), StoreError> {
        let key = Identity::of_client(client).key();
        Ok((key, self.state.store.inspect(&self.per_address, key, self.state.clock.now()).await?))
    }

    /// Forgets the passes that an address has got, which stay valid. True if it had got any.
    pub async fn reset(&self, client: Client) -> Result<bool, StoreError> {
        self.state.store.reset(&self.per_address.table, Identity::of_client(client).key()).await
    }

    /// Counts a pass against its address, unless its form has been counted before.
    async fn charge(&self, pass: PassId, client: Client) -> Result<(), NoPass> {
        let mode = Mode::Take { max_wait: Span::ZERO };
        let charge =
            |handle, key, shared_key| Charge { handle, key, cost: 1, mode, ban_for: None, dry_run: false, shared_key };
        // A cluster takes a shared key last. So a form is never marked as used before its address has paid.
        let charges = [
            charge(&self.per_address, Identity::of_client(client).key(), false),
            charge(&self.used_forms, pass.into(), true),
        ];
        let terms = Terms { may_pass: true, may_hold: false };
        let results = self.state.store.decide(&charges, terms, self.state.clock.now(), &|| Box::new(|_| {}));
        match results.await.as_deref() {
            Ok([_, form]) if form.status != CheckStatus::Pass => Ok(()),
            Ok([address, _]) if address.status != CheckStatus::Pass => {
                if address.first_refusal && self.state.refusal_lines.allows(self.state.clock.now()) {
                    tracing::info!(client = %client.address, "refusing passes: the address has had its `per_address`");
                }
                Err(NoPass::Exhausted(address.wait))
            }
            Ok(_) => {
                self.state.passes_given.add(0, 1);
                Ok(())
            }
            Err(_) => Err(NoPass::Unavailable),
        }
    }
}

/// Those of `per_address`, and of the used forms.
fn meters(config: &Challenge) -> [Meter; 2] {
    let Rate { count, period } = config.per_address;
    let once = Bucket::new(Rate { count: 1, period: FORM_LIFE }, 1, 1).expect("one in ten minutes is a small bucket");
    [Meter::Window(Window { count, period }), Meter::Bucket(once)]
}
