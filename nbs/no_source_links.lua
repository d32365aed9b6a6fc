-- nbdev links each definition to its repository. Until pyproject.toml gives the repository's URL, those lead nowhere.
function Link(link)
  if link.target:match("^/blob/") then return {} end
end
