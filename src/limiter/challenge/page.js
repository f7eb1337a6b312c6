// Sends the check page's form after a second. It is served without its comment lines and line breaks.
{
  const form = document.forms.namedItem('penstock');
  const status = form?.querySelector('p');
  const button = form?.querySelector('button');
  document.cookie = 'penstock_test=1; Path=/; SameSite=Lax';
  const hasCookies = document.cookie.includes('penstock_test=');
  document.cookie = 'penstock_test=; Path=/; Max-Age=0';
  if (form && status && button) {
    form.action += location.hash;
    if (!hasCookies) {
      status.textContent = 'Cookies are turned off. Please allow them for this site, and reload the page.';
      button.hidden = true;
    // A browser that is back so soon did not keep its pass, and would go round for ever. It gets the button.
    } else if (Date.now() - Number(sessionStorage.getItem('penstock')) > 10000) {
      status.textContent = 'You will be taken to your page in a second.';
      button.hidden = true;
      setTimeout(() => {
        sessionStorage.setItem('penstock', String(Date.now()));
        form.submit();
        button.hidden = false;
      }, 1050);
    }
  }
}
