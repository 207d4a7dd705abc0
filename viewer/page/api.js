// Requests to the server. A failure is an Error that carries the server's message and answer.

async function answered(address, options) {
  let response;
  try {
    response = await fetch(address, options);
  } catch (error) {
    throw error.name === "AbortError" ? error : new Error("The viewer does not answer.");
  }
  if (response.ok) return response;
  const answer = await response.json().catch(() => ({ error: `The viewer answered ${response.status}.` }));
  throw Object.assign(new Error(answer.error), { status: response.status, answer });
}

export const request = (name, query = {}, signal) =>
  answered(`/api/${name}?${new URLSearchParams(query)}`, { signal });

export const get = async (...asked) => (await request(...asked)).json();

export async function post(name, body) {
  const headers = { "Content-Type": "application/json" };
  const options = { method: "POST", headers, body: JSON.stringify(body), keepalive: true };
  return (await answered(`/api/${name}`, options)).json();
}

/** Asks for the newest of many things. An older request gives null, whatever became of it. */
export function newest(name) {
  let controller;
  return async (query) => {
    controller?.abort();
    const { signal } = (controller = new AbortController());
    const outcome = await get(name, query, signal).then((answer) => ({ answer }), (error) => ({ error }));
    return signal.aborted ? null : outcome;
  };
}
