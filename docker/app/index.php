<?php

declare(strict_types=1);

// A login form to try Penstock on. The password is "penstock", and /slow takes two seconds.

function respond(string $method, string $path, string $password): string
{
    if ($path === '/slow') {
        sleep(2);
        return 'That took a while.';
    }
    if ($method !== 'POST' || $path !== '/login') {
        return 'Welcome. Five wrong passwords lock you out for a quarter of an hour.';
    }
    if (hash_equals('penstock', $password)) {
        return 'You are in.';
    }
    http_response_code(401);
    return 'Wrong password.';
}

$path = explode('?', $_SERVER['REQUEST_URI'])[0];
$message = respond($_SERVER['REQUEST_METHOD'], $path, (string) filter_input(INPUT_POST, 'password'));
?>
<!doctype html>
<meta charset="utf-8">
<title>Example app</title>
<p><?= htmlspecialchars($message) ?></p>
<form method="post" action="/login">
  <label>Password <input type="password" name="password"></label>
  <button>Log in</button>
</form>
