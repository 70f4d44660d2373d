// What a user of tarantool-driver does. Its argument is user:password@host:port.
const assert = require('node:assert/strict');
const Connection = require('tarantool-driver');

async function main(address) {
  const [, username, password, host, port] = address.match(/^(.*):(.*)@(.*):(\d+)$/);
  const server = new Connection({ host, port: Number(port), username, password, lazyConnect: true });
  await server.connect();
  assert.deepEqual(await server.insert('s512', [1, 'first']), [[1, 'first']]);
  await server.update('s512', 'primary', [1], [['=', 1, 'changed']]);
  assert.deepEqual(await server.select('s512', 'primary', 1, 0, 'eq', [1]), [[1, 'changed']]);
  assert.deepEqual(await server.call('box.space.s512:insert', [2, 'called']), [[2, 'called']]);
  assert.deepEqual(await server.call('box.space.s512:select'), [[1, 'changed'], [2, 'called']]);
  assert.deepEqual(await server.call('box.space.s512:len'), [[2]]);
  assert.equal((await server.call('box.info'))[0][0].status, 'running');
  await assert.rejects(server.call('missing'), /not defined/);
  server.disconnect();
}

main(process.argv[2]).catch((error) => {
  console.error(error);
  process.exit(1);
});
